"""The whole training step of the decoder model: loading, forward, backward and optimiser."""

from dataclasses import replace
from functools import partial
from itertools import chain, count, cycle

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import peers, workloads
from benchmarks.measuring import ON_GPU, REHEARSAL, sized
from lattice_attn.backends import reference
from lattice_attn.masks import MASKS
from mgt.dialogue.settings import DialogueSettings
from mgt.dialogue.training.corpus import Corpus
from mgt.dialogue.training.decoder_stages import build_stages
from mgt.nn.batching import under_budget
from mgt.nn.devices import in_compute_dtype
from mgt.records import Dialogue
from mgt.training.loop import Run
from mgt.training.optimiser import Optimiser
from mgt.training.stage import EpochSteps
from mgt.training.step import StepRunner

WINDOWS = sized(64, 16, 2)
STEPS = sized(16, 2, 1)


class PaddedEncoder(nn.Module):
    """The same weights on a padded batch. The decoder stays packed, which favours this peer."""

    def __init__(self, encoder, form):
        super().__init__()
        self.encoder, self.form = encoder, form

    def forward(self, batch):
        encoder, layout = self.encoder, batch.last_layout
        grid = reference.sample_grid(layout)
        spans = layout.spans[grid].long()
        spans[..., 2].masked_fill_(grid < 0, -1)
        head, tail = spans[..., 0], spans[..., 1]
        distance = reference.absmin(
            head[:, :, None], tail[:, :, None], head[:, None], tail[:, None]
        )
        column = layout.radius + distance.clamp(-layout.radius, layout.radius)
        masks = encoder.settings.layer_masks
        hidden = {
            mask: ~reference.visible(spans, MASKS[mask]) & (grid >= 0)[:, :, None]
            for mask in set(masks)
        }
        x = encoder.embedding(batch.ids[grid]) * encoder.settings.width**0.5
        x = encoder.dropout(in_compute_dtype(x))
        for layer, mask in zip(encoder.layers, masks, strict=True):
            table = layer.attention.positions(layout)
            seen = peers.padded_layer(layer.attention, x, column, hidden[mask], table, self.form)
            x = layer.feed_forward(layer.norm(x, seen))
        return x[grid >= 0]


def trainer(dialogues, tmp_path, regroup, form=None, **settings):
    """A function that takes some steps, and the number of labelled windows in them."""
    # The padded peers shape their work to each batch, so no graph can hold them.
    settings = {"short_windows": 0, "answer_swaps": 0, "cuda_graphs": not form} | settings
    run = Run(tmp_path, DialogueSettings(**settings))
    model, (_, stage) = build_stages(run, Corpus(dialogues), None)
    batches = regroup(list(chain(*stage.plan(np.random.default_rng(0)))))
    steps = EpochSteps(replace(stage, plan=lambda _: batches), [0], 0, 1, 1)
    model.to(run.device)
    if form:
        batch = steps[0][0][0].encoder.to(run.device)
        packed, model.encoder = model.encoder, PaddedEncoder(model.encoder, form).eval()
        with torch.no_grad():
            torch.testing.assert_close(model.encoder(batch), packed(batch), atol=1e-3, rtol=1e-3)
    model.train()
    optimiser = Optimiser(stage, run.settings)
    tokens = max(sum(example.sample.size for example in batch) for batch in batches)
    runner = StepRunner(
        model, run.settings.model_copy(update={"batch_tokens": tokens}), run.accelerator, run.device
    )
    loaded, numbers = iter(runner.load(steps, cycle(range(len(steps))))), count()

    def work():
        for _ in batches:
            runner.accumulate(next(loaded))
            optimiser.step(next(numbers), 0.5)

    return work, sum(len(example.sequences) for batch in batches for example in batch)


def test_step(corpus, wanted, measure, tmp_path):
    def in_windows(examples):
        return [examples[step * WINDOWS : (step + 1) * WINDOWS] for step in range(STEPS)]

    def in_dialogues(examples):
        # As many tokens a step as the windows have, which is five times as many windows.
        return list(under_budget(examples, lambda e: len(e.sequences), 5 * WINDOWS))[:STEPS]

    start = partial(trainer, workloads.consultations(sized(400, 60, 2), corpus), tmp_path)
    whole = "ours, context=dialogue"
    trainers = {"ours": start(in_windows), whole: start(in_dialogues, context="dialogue")}
    if ON_GPU:
        trainers["ours, no graph"] = start(in_windows, cuda_graphs=False)
    trainers |= {form: start(in_windows, form) for form in wanted(["gathered", "nxnxd"])}
    works, windows = ({name: pair[i] for name, pair in trainers.items()} for i in (0, 1))
    measure(
        f"for each labelled window, at {WINDOWS} a batch",
        works,
        windows,
        not_peers=[whole, "ours, no graph"],
    )


@pytest.mark.parametrize("characters", [1000, *[5000, 25_000, 100_000] * (not REHEARSAL)])
def test_one_long_dialogue(characters, corpus, measure, tmp_path):
    source = (m for d in cycle(workloads.consultations(400, corpus)) for m in d.messages)
    messages = next(under_budget(source, lambda message: len(message.text), characters))
    work, _ = trainer(
        [Dialogue("long", tuple(messages))],
        tmp_path,
        lambda e: [e],
        context="dialogue",
        activation_checkpointing=True,
    )
    measure(f"one dialogue of {characters:,} characters", {"ours": work}, size=characters)
