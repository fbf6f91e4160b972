"""The four passes on a CPU: loops that Numba vectorises, run without the GIL on a thread pool."""
