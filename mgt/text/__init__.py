"""From text to lattices, ids and passages."""
