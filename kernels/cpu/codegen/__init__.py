"""From CPU kernel source, through Numba and LLVM, to cached machine code."""
