"""Speech encoders with relative positions, on their own weights.

Each works out an n x n bias before it calls transformers' attention interface, so here the forward
of each attention module is replaced. Their tables run from the highest distance down.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.dropins.binding import Binding
from lattice_attn.dropins.huggingface.calls import CallHook, attend, padding_of, plain_layout
from lattice_attn.layout import Layout, check_layout

PARAKEET = "ParakeetEncoder"
ENCODERS = ("Wav2Vec2ConformerEncoder", "Wav2Vec2BertEncoder", PARAKEET)
HIDING = 2.0**12  # its square comes off a padded key's scores, and it fits float16


def is_encoder(module: nn.Module) -> bool:
    return type(module).__name__ in ENCODERS


def check(encoder: Any) -> None:
    kind = getattr(encoder.config, "position_embeddings_type", "relative")
    if kind not in ("relative", "relative_key"):
        raise ValueError(
            f"model has position_embeddings_type={kind!r}; only relative positions are supported, "
            "and without them transformers' own attention already takes linear memory"
        )


def convert(encoder: Any, backend: str) -> None:
    if isinstance(encoder.layers[0].self_attn.forward, AttentionForward):
        return
    is_parakeet = type(encoder).__name__ == PARAKEET
    for layer in encoder.layers:
        layer.self_attn.forward = AttentionForward(layer.self_attn, backend, is_parakeet)
        layer.register_forward_pre_hook(_mask_convolution, with_kwargs=True)
    (ParakeetCall if is_parakeet else Wav2Vec2Call)(encoder)


@dataclass
class AttentionForward:
    module: Any
    backend: str
    is_parakeet: bool

    def __call__(self, hidden_states: Tensor, **named: Any) -> tuple[Tensor, Tensor | None]:
        m = self.module
        if self.is_parakeet:
            *projections, output = m.q_proj, m.k_proj, m.v_proj, m.o_proj
            dim, rate, biases = m.head_dim, m.attention_dropout, (m.bias_u, m.bias_v)
            table = m.relative_k_proj(named["position_embeddings"][0])
        else:
            *projections, output = m.linear_q, m.linear_k, m.linear_v, m.linear_out
            dim, rate = m.head_size, m.dropout.p
            if m.position_embeddings_type == "relative":
                biases = m.pos_bias_u, m.pos_bias_v
                table = m.linear_pos(named["relative_position_embeddings"][0])
            else:
                biases, table = (None, None), _shaw_table(m, hidden_states.device)
        q, k, v = (project(hidden_states).unflatten(2, (-1, dim)) for project in projections)
        table = table.flip(0).unflatten(1, (-1, dim))
        if (padding := named.get("hidden_keys")) is not None:
            # A further column hides padded keys, and leaves padded queries their outputs.
            q, k, v, table = (F.pad(x, (0, 8)) for x in (q, k, v, table))
            q[..., dim], k[..., dim] = HIDING, padding[..., None] * -HIDING
            biases = tuple(None if x is None else F.pad(x, (0, 8)) for x in biases)  # type: ignore[assignment]
        out, weights = attend(
            (q, k, v), table, biases, rate * m.training, m.scaling, self.backend, named
        )
        return output(out[..., :dim].flatten(2)), weights


def _shaw_table(module: Any, device: torch.device) -> Tensor:
    """One for all heads, clipped at different distances on its two sides."""
    left, right = module.left_max_position_embeddings, module.right_max_position_embeddings
    key_minus_query = torch.arange(-max(left, right), max(left, right) + 1, device=device)
    return module.distance_embedding(key_minus_query.clamp(-left, right) + left)


def _layout(
    named: dict[str, Any],
    batch: int,
    n: int,
    padding: Tensor | None,
    device: torch.device,
    reach: int | None = None,
) -> Layout:
    """The caller's, which may add a window or make it causal, or else plain frames."""
    if (layout := named.get("layout")) is None:
        return plain_layout(batch, n, padding, device, max_distance=reach)
    check_layout(layout)
    if layout.shape != (batch, n):
        raise ValueError(f"the encoder has {batch} rows of {n} frames, which does not fit {layout}")
    if reach is not None and layout.radius > reach:
        raise ValueError(
            f"this encoder clips its distances; build the layout with max_distance={reach}"
        )
    return Binding(layout.to(device)).under(padding, None)


class Wav2Vec2Call(CallHook):
    """Gives the layers a layout and the padding, and spares the encoder its n x n mask."""

    def adjust(self, encoder: Any, named: dict[str, Any]) -> None:
        x, config = named["hidden_states"], encoder.config
        padding = padding_of(named.pop("attention_mask", None))
        is_bert, reach = hasattr(config, "left_max_position_embeddings"), None
        if config.position_embeddings_type == "relative_key":
            reach = max(config.left_max_position_embeddings, config.right_max_position_embeddings)
        if padding is not None:
            named["hidden_states"] = x.masked_fill(padding[..., None], 0)
            named["real_frames"] = ~padding
            if not is_bert or config.add_adapter:  # convolutions read what padded frames become
                named["hidden_keys"], padding = padding, None
        named["layout"] = _layout(named, x.shape[0], x.shape[1], padding, x.device, reach)


def _mask_convolution(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if (real := named.get("real_frames")) is None:
        return None
    if "conv_attention_mask" in named:
        return arguments, named | {"conv_attention_mask": real}
    if "position_embeddings" in named:  # Parakeet
        return arguments, named | {"attention_mask": real[:, None, None]}
    return None


class ParakeetCall(CallHook):
    """The same. The mask passes the encoder by, and reaches its subsampling beside the features."""

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder)
        encoder.subsampling.register_forward_pre_hook(self.mask_features)
        encoder.register_forward_hook(self.return_mask, with_kwargs=True)

    def adjust(self, encoder: Any, named: dict[str, Any]) -> None:
        x, mask = named["input_features"], named.pop("attention_mask", None)
        frames, padding = _subsampled(encoder, x.shape[1]), padding_of(mask)
        if padding is not None:
            named["real_frames"] = encoder._get_output_attention_mask(mask, frames)
            named["input_features"], padding = x.view_as(x), ~named["real_frames"]
            named["input_features"].attention_mask = mask
        named["layout"] = _layout(named, x.shape[0], frames, padding, x.device)

    def mask_features(self, subsampling: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments[0], getattr(arguments[0], "attention_mask", None)

    def return_mask(self, encoder: Any, arguments: Any, named: dict[str, Any], output: Any) -> Any:
        if "real_frames" not in named or not named.get("output_attention_mask", True):
            return None
        mask = named["real_frames"].int()
        return (
            (*output, mask)
            if isinstance(output, tuple)
            else type(output)(**output, attention_mask=mask)
        )


@torch.compiler.disable
def _subsampled(encoder: Any, features: int) -> int:
    return int(encoder._get_subsampling_output_length(torch.tensor(features, device="cpu")))
