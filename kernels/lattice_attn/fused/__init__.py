"""The Triton backend. `launch` is its entry point; the other files hold kernels."""
