"""`nbnorm fuzz`."""
