"""The Triton backend. `passes` is its entry point, and `launcher` starts the kernels."""
