"""Lattice attention without the n x n x d tensor."""

from lattice_attn.attention import lattice_attention, lattice_attention_with_weights
from lattice_attn.layout import Capacity, Layout
from lattice_attn.modules import LatticeAttention
