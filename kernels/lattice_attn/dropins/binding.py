"""`use_layout`: how a layout reaches layers whose callers cannot pass it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lattice_attn.checks import require
from lattice_attn.layout import Layout, check_layout
from lattice_attn.torch_private import (
    is_exporting,
    next_node_number,
    running_node_number,
    uncompiled,
)

NO_LAYOUT = (
    "no layout: call the model inside `with lattice_attn.use_layout(model, layout):`, in the same "
    "thread. For plain text, use Layout.sequence(batch, n)"
)
LOST_LAYOUT = (
    "no layout is known for the forward pass that activation checkpointing is repeating. Pass "
    "use_reentrant=False, or call backward() inside that pass's use_layout block; with several "
    "threads, give each its own model"
)


class Binding:
    """A layout that several layers share, and its latest version under a `key_padding_mask`."""

    def __init__(self, layout: Layout) -> None:
        check_layout(layout)
        self.layout, self.is_exported = layout, is_exporting()
        self._replanned: tuple[Tensor, Layout, set[object]] | None = None

    def under(self, mask: Tensor | None, layer: object) -> Layout:
        layout = self.layout
        if mask is None:
            return layout
        padding = mask.flatten()
        if mask.is_floating_point():
            padding = padding.isneginf()
            require(
                (padding | (mask.flatten() == 0)).all(),
                "a float key_padding_mask may hold only 0 and -inf",
            )
        elif mask.dtype != torch.bool:
            raise TypeError(f"key_padding_mask must be boolean or floating-point, got {mask.dtype}")
        if not layout.has_padding:
            layout = self._with_padding(mask, padding, layer)
        require(
            (padding == layout.padding).all(),
            "key_padding_mask differs from the padding_mask of the layout",
        )
        return layout

    @uncompiled
    def _with_padding(self, mask: Tensor, padding: Tensor, layer: object) -> Layout:
        """Planning waits for the GPU, so the layers of a stack, which get one mask, do it once."""
        if self._replanned:
            earlier, layout, layers = self._replanned
            # A layer that comes a second time has begun another pass, perhaps on a refilled mask.
            if (
                padding.equal(layout.padding)
                if mask.is_cpu
                else (earlier is mask and layer not in layers)
            ):
                layers.add(layer)
                return layout
        layout = self.layout.with_padding(padding)
        self._replanned = mask, layout, {layer}
        return layout


class Stay:
    """One layer's time in one block, told by the numbers of the autograd nodes made during it."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._depth = binding, len(_open.bindings)
        self.opened_in = _running_node()
        self._runs: list[range] = []
        self.resume()

    @property
    def binding(self) -> Binding:
        # torch.compile takes a tensor that it reaches through a module to be of fixed shape.
        return _open.bindings[self._depth] if torch.compiler.is_compiling() else self._binding

    def resume(self) -> None:
        if not torch.compiler.is_compiling():
            self._runs.append(range(next_node_number(), sys.maxsize))

    def pause(self) -> None:
        if not torch.compiler.is_compiling():
            self._runs[-1] = range(self._runs[-1].start, next_node_number())

    def made(self, node: int) -> bool:
        return any(node in run for run in self._runs)


class Stays:
    """One layer's: each thread's present one, and those that a backward pass may still ask for."""

    def __init__(self) -> None:
        self._thread, self._alive, self._lock = _OfThread(), WeakSet[Stay](), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stays, ()  # a copy of a model is in no block

    def enter(self, binding: Binding) -> Stay | None:
        """Returns what to go back to."""
        outer, self._thread.stay = self._thread.stay, Stay(binding)
        if outer is not None:
            outer.pause()
        if not torch.compiler.is_compiling():
            with self._lock:
                self._alive.add(self._thread.stay)
        return outer

    def leave(self, outer: Stay | None) -> None:
        assert self._thread.stay is not None
        self._thread.stay.pause()
        self._thread.stay = outer
        if outer is not None:
            outer.resume()

    def current(self) -> Stay:
        stay, node = self._thread.stay, _running_node()
        if node is not None and not (stay is not None and stay.opened_in == node):
            with self._lock:
                found = [stay for stay in self._alive if stay.made(node)]
            if len(found) != 1:
                raise RuntimeError(LOST_LAYOUT)
            return found[0]
        if stay is None:
            raise RuntimeError(NO_LAYOUT)
        if is_exporting() and not stay.binding.is_exported:
            raise RuntimeError(
                "torch.export would freeze this batch's spans. Export a module whose forward takes "
                "the layout, and opens use_layout with it"
            )
        return stay


class _OfThread(threading.local):
    def __init__(self) -> None:  # torch 2.11 would compile a default on the class into the graph
        self.stay: Stay | None = None


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.bindings: tuple[Binding, ...] = ()


_open = _OpenBlocks()


@contextmanager
def use_layout(model: nn.Module, layout: Layout) -> Iterator[None]:
    """Give `layout` to every `LatticeMultiheadAttention` in `model`, for this block and thread.

    When activation checkpointing runs a layer again, it gets the layout that it had the first time.
    """
    binding = Binding(layout)
    layers = [x for m in model.modules() if isinstance(x := getattr(m, "stays", None), Stays)]
    if not layers:
        raise ValueError(
            "model has no LatticeMultiheadAttention; call lattice_attn.convert(model) first. "
            "A Hugging Face model takes layout= in its call"
        )
    outer = [stays.enter(binding) for stays in layers]
    _open.bindings += (binding,)
    try:
        yield
    finally:
        _open.bindings = _open.bindings[:-1]
        for stays, earlier in zip(layers, outer, strict=True):
            stays.leave(earlier)


def _running_node() -> int | None:
    return None if torch.compiler.is_compiling() else running_node_number()
