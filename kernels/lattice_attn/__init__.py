"""Lattice attention without the n x n x d tensor."""

from lattice_attn import flat
from lattice_attn.attention import lattice_attention, lattice_attention_with_weights
from lattice_attn.dropins.binding import use_layout
from lattice_attn.dropins.conversion import convert, from_pretrained
from lattice_attn.dropins.multihead import LatticeMultiheadAttention
from lattice_attn.layout import Capacity, Layout
from lattice_attn.modules import LatticeAttention

__all__ = [
    "Capacity",
    "LatticeAttention",
    "LatticeMultiheadAttention",
    "Layout",
    "convert",
    "flat",
    "from_pretrained",
    "lattice_attention",
    "lattice_attention_with_weights",
    "use_layout",
]
