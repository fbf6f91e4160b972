"""The thread pool that shares a CPU kernel's work, without the GIL."""
