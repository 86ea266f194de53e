"""The `torch` backend: dense blocks in plain PyTorch, in linear memory, on any device."""
