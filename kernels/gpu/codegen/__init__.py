"""Host code: from kernel source, through Numba and PTX, to a cached cubin."""
