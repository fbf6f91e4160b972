"""cuDNN's graph API: its descriptors, its engines, and the choice among those."""
