"""What nbnorm does for a given model, found out by running it."""
