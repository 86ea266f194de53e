"""The public functions: check the arguments, then choose a backend."""

from typing import Any

import torch
from torch import Tensor

from lattice_attn.backends import dropout, operators, reference
from lattice_attn.backends.choice import BACKENDS, choose
from lattice_attn.backends.contract import Call
from lattice_attn.checks import check_choice, check_rate
from lattice_attn.layout import Layout, check_layout
from lattice_attn.torch_private import is_exporting


def lattice_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    layout: Layout,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend over the pairs that `layout` makes visible, with the scores

        scale * ((q_i + content_bias) . k_j + (q_i + position_bias) . table[distance(i, j)])

    Args:
        q, k, v: `[tokens, heads, dim]`, with any strides.
        table: `[2r + 1, heads, dim]` with `r >= layout.radius`; row `r + d` is for distance `d`.
            For FourPos, `[widths, widths, 2r + 1, heads, dim]`: query width, key width, and head
            minus head. With 1 in place of `heads`, all heads share it. None drops the position
            term.
        layout: the spans and the mask, on the device of `q`.
        content_bias, position_bias: Transformer-XL's u and v, `[heads, dim]`.
        dropout_p: the rate of dropout on the attention weights. Pass 0 outside training.
        scale: `dim ** -0.5` unless given.
        backend: "triton", "torch" or "reference". "auto" takes Triton on a GPU that can run it.

    Returns:
        `[tokens, heads, dim]`, zero at padding.
    """
    check_choice("backend", backend, BACKENDS)
    call = _checked_call(q, k, v, table, layout, content_bias, position_bias, dropout_p, scale)
    if backend == "reference":
        return _by_reference(call, layout, reference.sample_grid(layout))[0]
    backend = choose(backend, call.q)
    return operators.attend(
        call._replace(tiles=layout.tile_plan()) if backend == "triton" else call, backend
    )


def lattice_attention_with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    layout: Layout,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output of `lattice_attention` and its weights, in quadratic time and memory.

    The weights are `[batch, heads, n, n]` for a padded layout, `[heads, tokens, tokens]` otherwise.
    """
    call = _checked_call(q, k, v, table, layout, content_bias, position_bias, dropout_p, scale)
    grid = torch.arange(layout.tokens, device=q.device).view(layout.shape or (1, layout.tokens))
    out, weights = _by_reference(call, layout, grid)
    return out, weights if layout.shape else weights[0]


def _by_reference(call: Call, layout: Layout, grid: Tensor) -> tuple[Tensor, Tensor]:
    weights = reference.weights(call, layout, grid)
    return reference.mix(weights, call.v, layout, grid), weights


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    layout: Layout,
    content_bias: Tensor | None,
    position_bias: Tensor | None,
    dropout_p: float,
    scale: float | None,
) -> Call:
    check_layout(layout)
    check_rate("dropout_p", dropout_p)
    if torch.jit.is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export()):
        raise RuntimeError(
            "ONNX and torch.jit.trace cannot hold lattice attention; use torch.export"
        )
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v}
    optional = {"table": table, "content_bias": content_bias, "position_bias": position_bias}
    tensors |= {name: x for name, x in optional.items() if x is not None}
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or not x.is_floating_point():
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a floating-point tensor, got {kind}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} but q is on {q.device}")
    if layout.device != q.device:
        raise ValueError(f"layout is on {layout.device} but q is on {q.device}; call layout.to()")
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        tensors = {name: x if "bias" in name else x.to(dtype) for name, x in tensors.items()}
        q = tensors["q"]
    for name, x in tensors.items():
        # The biases are parameters, which mixed precision keeps in float32.
        if x.dtype != q.dtype and not ("bias" in name and x.dtype == torch.float32):
            raise TypeError(f"{name} is {x.dtype} but q is {q.dtype}")
    _check_shapes(tensors, layout)
    tokens, heads, dim = q.shape
    if scale is not None and scale < 0:  # backends find a row's peak before they scale it
        tensors |= {name: -x for name, x in tensors.items() if name == "q" or "bias" in name}
    return Call(
        tensors["q"],
        tensors["k"],
        tensors["v"],
        None if table is None else _fitted(tensors["table"], heads, layout),
        tensors.get("content_bias"),
        tensors.get("position_bias"),
        dropout.draw_noise(tokens, heads, q.device) if dropout_p else None,
        layout.spans,
        None,
        layout.mask,
        layout.position == "fourpos",
        dropout_p,
        dim**-0.5 if scale is None else abs(scale),
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()),
    )


def _fitted(table: Tensor, heads: int, layout: Layout) -> Tensor:
    """With a row for each head, and none beyond `max_distance`."""
    if layout.mask.clips:
        radius = torch.sym_min(table.shape[-3] // 2, layout.mask.max_distance)
        table = table.narrow(-3, table.shape[-3] // 2 - radius, 2 * radius + 1)
    return table if table.shape[-2] == heads else table.expand(*table.shape[:-2], heads, -1)


def _check_shapes(tensors: dict[str, Tensor], layout: Layout) -> None:
    q, table = tensors["q"], tensors.get("table")
    if q.ndim != 3 or q.shape[1] == 0 or q.shape[2] == 0:
        raise ValueError(f"q has shape {list(q.shape)} but must be [tokens, heads, dim]")
    if q.shape[0] != layout.tokens:
        raise ValueError(f"q has {q.shape[0]} tokens but layout has {layout.tokens}")
    for name, x in tensors.items():
        expected = q.shape[1:] if "bias" in name else q.shape
        if name != "table" and x.shape != expected:
            raise ValueError(f"{name} has shape {list(x.shape)} but must be {list(expected)}")
    if table is None:
        if "position_bias" in tensors:
            raise ValueError("position_bias has no effect when table is None")
        return
    leading = [layout.widths.shape[0]] * 2 if layout.position == "fourpos" else []
    if (
        table.ndim != len(leading) + 3
        or list(table.shape[:-3]) != leading
        or table.shape[-2:] not in (q.shape[1:], (1, q.shape[2]))
        or table.shape[-3] % 2 == 0
    ):
        form = ", ".join(map(str, [*leading, "2r + 1", *q.shape[1:]]))
        raise ValueError(
            f"table has shape {list(table.shape)} but must be [{form}] for this "
            f"{layout.position} layout"
        )
    if table.shape[-3] < 2 * layout.radius + 1:
        raise ValueError(
            f"table has {table.shape[-3]} rows of distances but layout.radius is {layout.radius}, "
            f"which needs {2 * layout.radius + 1}"
        )
