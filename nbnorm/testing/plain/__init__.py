"""Fuzzes a user's own versions of the ten plain kernels. docs/own-kernels.md is the manual."""
