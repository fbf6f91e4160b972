"""Benchmarks. They need a GPU, cuDNN and PyTorch: `python -m bench`."""
