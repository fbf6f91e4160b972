"""cuDNN's convolutions, through its graph API."""
