"""Where models that version 0.1.0 pickled look for this class."""

from lattice_attn.dropins.multihead import LatticeMultiheadAttention

__all__ = ["LatticeMultiheadAttention"]
