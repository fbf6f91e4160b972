"""`nbnorm check`."""
