"""The networks, their inputs, and their folder on disk."""
