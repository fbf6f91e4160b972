"""cuDNN's batch norm as a back end."""
