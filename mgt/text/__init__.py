"""From text to lattices and ids."""
