"""Lattice attention in models that were written without it."""
