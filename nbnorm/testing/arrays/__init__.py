"""Moves arrays between the host, the GPU and other libraries."""
