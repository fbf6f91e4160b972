"""Device code that the GPU and the CPU share: the arithmetic, and the per-channel finalizers."""
