"""Lattice attention without the n x n x d tensor."""

from lattice_attn import flat
from lattice_attn.attention import lattice_attention, lattice_attention_with_weights
from lattice_attn.conversion import convert, use_layout
from lattice_attn.layout import Capacity, Layout
from lattice_attn.modules import LatticeAttention
from lattice_attn.multihead import LatticeMultiheadAttention

__all__ = [
    "Capacity",
    "LatticeAttention",
    "LatticeMultiheadAttention",
    "Layout",
    "convert",
    "flat",
    "lattice_attention",
    "lattice_attention_with_weights",
    "use_layout",
]
