"""The small kernels that run before or between the passes, and touch no tensor."""
