"""The public functions: check the arguments, then choose a backend."""

import importlib.util
import os
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lattice_attn import dropout, ops, reference
from lattice_attn.call import Call
from lattice_attn.checks import check_choice, check_rate
from lattice_attn.layout import Layout

BACKENDS = ("auto", "triton", "torch", "reference")
TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HAS_TRITON = importlib.util.find_spec("triton") is not None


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
            minus head. None drops the position term.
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
    if backend == "auto":
        backend = "triton" if q.is_cuda and not _why_not_triton(call.q) else "torch"
    elif backend == "triton" and (reason := _why_not_triton(call.q)):
        raise RuntimeError(f'backend "triton" cannot run: {reason}')
    return ops.attend(call, backend)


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


def _why_not_triton(q: Tensor) -> str:
    if not HAS_TRITON:
        return "the triton package is not installed"
    if q.dtype not in TRITON_DTYPES:
        return f"it takes float16, bfloat16 and float32, and q is {q.dtype}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter gets bfloat16 wrong" if q.dtype == torch.bfloat16 else ""
    return _why_not_on(q.device)


@torch.compiler.assume_constant_result
def _why_not_on(device: torch.device) -> str:
    if device.type == "cuda":
        return _why_not_on_gpu(device)
    import triton

    with suppress(RuntimeError):  # there is no driver
        if triton.runtime.driver.active.get_active_torch_device() == device:
            return ""
    return f"q is on {device}; move it to a GPU, or set TRITON_INTERPRET=1 before starting"


@cache
def _why_not_on_gpu(device: torch.device) -> str:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # its first use builds a C module
    except Exception as error:
        reason = f"Triton needs a C compiler and Python's headers, and could not start: {error}"
        warnings.warn(f"{reason}. Lattice attention is much slower without it", stacklevel=2)
        return reason
    return ""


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
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
    check_rate("dropout_p", dropout_p)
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
    return Call(
        q,
        tensors["k"],
        tensors["v"],
        tensors.get("table"),
        content_bias,
        position_bias,
        dropout.draw_noise(tokens, heads, q.device) if dropout_p else None,
        layout.plan,
        layout.split,
        layout.mask,
        dropout_p,
        dim**-0.5 if scale is None else scale,
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()),
    )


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
        or table.shape[-2:] != q.shape[1:]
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
