"""cuDNN's batch norm as a back end, which does instance norm too."""
