"""The module and the drop-in, forward with backward, as a training loop calls them.

Every call has another batch, and pays for its own layout or indices.
"""

from copy import deepcopy
from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lattice_attn
from benchmarks import lattices, peers
from benchmarks.measuring import DEVICE, ON_GPU, sized
from lattice_attn.backends.blocked.cpu import has_bf16

WIDTH, HEADS, LAYERS = 256, 4, 3
BATCHES = 64
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", *["bf16"] * (ON_GPU or has_bf16())])


def stepping(forward, modules, precision):
    """A function that takes `forward` and its backward pass on batch 0, then batch 1, and so on."""
    numbers = count()

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16, precision == "bf16"):
            out = forward(next(numbers) % BATCHES)
        out.backward(out.detach())
        modules.zero_grad()

    return step


@PRECISIONS
@pytest.mark.parametrize("tokens", sized([300, 5000, 100_000], [300, 5000], [50]))
def test_lattice_attention(tokens, precision, corpus, measure):
    batches = [lattices.dialogues(tokens, corpus, seed) for seed in range(BATCHES)]
    layers = nn.ModuleList(lattice_attn.LatticeAttention(WIDTH, HEADS) for _ in range(LAYERS))
    layers, x = layers.to(DEVICE), torch.randn(tokens, WIDTH, device=DEVICE)

    def ours(number):
        y, layout = x, batches[number].layout().to(DEVICE, non_blocking=True)
        for layer in layers:
            y = y + layer(y, layout)
        return y

    layouts = [spans.layout().to(DEVICE) for spans in batches]  # the peer reads only their radius

    def bucketed(number):
        y, attend = x, peers.bucketed(batches[number], layouts[number], 0.0)
        for layer in layers:
            projected = F.linear(y, layer.in_proj_weight, layer.in_proj_bias)
            positions = layer.positions
            biases = (
                b.to(projected.dtype) for b in (positions.content_bias, positions.position_bias)
            )
            q, k, v = projected.unflatten(1, (3, HEADS, -1)).unbind(1)
            y = y + layer.out_proj(attend(q, k, v, positions(layouts[number]), *biases).flatten(1))
        return y

    torch.testing.assert_close(ours(0), bucketed(0), atol=1e-4, rtol=1e-4)
    works = {f.__name__: stepping(f, layers, precision) for f in (ours, bucketed)}
    measure(f"LatticeAttention: {tokens:,} tokens, {precision}", works)


@PRECISIONS
@pytest.mark.parametrize(
    ("batch", "longest"), [(1, 100), *sized([(16, 250), (64, 1000)], [(16, 250)], [])]
)
def test_converted_encoder(batch, longest, precision, measure):
    """Plain tokens in samples of a third to all of `longest`, padded."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0.0, batch_first=True)
    original = nn.TransformerEncoder(layer, LAYERS).to(DEVICE)
    model = deepcopy(original)
    lattice_attn.convert(model)
    for layer in model.layers:
        nn.init.normal_(layer.self_attn.positions.project.weight, std=0.05)
    lengths = torch.randint(longest // 3, longest + 1, (BATCHES, batch, 1))
    paddings = [torch.arange(int(some.max())) >= some for some in lengths]
    tokens = torch.randn(batch, longest, WIDTH, device=DEVICE)
    batches = [(tokens[:, : p.shape[1]].contiguous(), p.to(DEVICE)) for p in paddings]
    layouts = [lattice_attn.Layout.sequence(*p.shape).to(DEVICE) for p in paddings]

    def run(encoder, number):
        x, padding = batches[number]
        return encoder(x, src_key_padding_mask=padding)

    def ours(number):
        layout = lattice_attn.Layout.sequence(*paddings[number].shape, paddings[number])
        with lattice_attn.use_layout(model, layout.to(DEVICE, non_blocking=True)):
            return run(model, number)

    def gathered(number):
        (x, padding), layout = batches[number], layouts[number]
        places = torch.arange(x.shape[1], device=DEVICE)
        column = (layout.radius + places[:, None] - places).expand(batch, -1, -1)
        for layer in model.layers:
            table = layer.self_attn.positions(layout)
            seen = peers.padded_layer(
                layer.self_attn, x, column, padding[:, None], table, "gathered"
            )
            x = layer.norm1(x + seen)
            x = layer.norm2(x + layer.linear2(layer.linear1(x).relu()))
        return x

    real = ~batches[0][1]
    torch.testing.assert_close(ours(0)[real], gathered(0)[real], atol=1e-4, rtol=1e-4)
    works = {f.__name__: stepping(f, model, precision) for f in (ours, gathered)}
    works["unconverted"] = stepping(partial(run, original), original, precision)
    workload = f"converted encoder: {batch} x {longest}, {precision}"
    measure(workload, works, not_peers=["unconverted"])
