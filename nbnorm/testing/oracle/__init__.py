"""A case's exact results, and how far from those an implementation may be."""
