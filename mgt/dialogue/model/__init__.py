"""The network, and the packed batches that it takes."""
