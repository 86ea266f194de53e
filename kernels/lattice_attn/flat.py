"""`lattice_attn.flat.patch`, and the classes by which a pickled FLAT encoder names its patches."""

from lattice_attn.dropins.flat import AttentionForward, FusionForward, LayoutCache, Positions, patch

__all__ = ["AttentionForward", "FusionForward", "LayoutCache", "Positions", "patch"]
