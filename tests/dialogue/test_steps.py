"""A step's loading and its graph. Without a GPU, a recording of its operators stands in."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lattice_attn.backends import operators
from mgt import as_dialogue
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.settings import DialogueSettings
from mgt.dialogue.training import decoder_stages, mention_stages
from mgt.dialogue.training.corpus import Corpus
from mgt.training import graphs
from mgt.training.loop import Run
from mgt.training.optimiser import Optimiser
from mgt.training.stage import EpochSteps
from mgt.training.step import StepRunner
from tests.dialogue import corpus


class Recording(TorchDispatchMode):
    """As in a CUDA graph, no Python runs again, and every shape and number stays as it was."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        out = operator(*arguments, **named or {})
        self.calls.append((operator, arguments, named or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        with torch.utils._python_dispatch._disable_current_modes():
            for operator, arguments, named, out in self.calls:
                assert "_local_scalar" not in str(operator), "it waits for the device"
                if not operator.is_view:
                    fresh = tree_leaves(operator(*arguments, **named))
                    for old, new in zip(tree_leaves(out), fresh, strict=True):
                        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                            assert old.shape == new.shape
                            old.data.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    made, real = [], graphs.record

    def record(work, device):
        if device.type == "cuda":
            made.append(None)
            return real(work, device)
        with Recording() as recording:
            result = work()
        made.append(recording)
        return result, recording.replay

    def as_one_operator(call, backend):
        return operators.forward_op(*operators.for_operator(call), backend)[0]

    monkeypatch.setattr(graphs, "record", record)
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "can_record", lambda _: True)
        monkeypatch.setattr("lattice_attn.backends.blocked.steps.HELD_ELEMENTS", 0)
        monkeypatch.setattr(operators, "attend", as_one_operator)
    return made


def stage_of(tmp_path, number=1, records=None, mentions=False, **values):
    values |= corpus.TINY | {"dropout": 0, "batch_tokens": 300, "precision": "fp32"}
    data = Corpus(list(map(as_dialogue, records or corpus.dialogues(120))))
    if mentions:
        del values["decoder_layers"]
        run = Run(tmp_path, MentionSettings(**values, pretrain_epochs=1))
        stage = mention_stages.build_stages(run, data, None, None)[1][number]
    else:
        run = Run(tmp_path, DialogueSettings(**values, answer_swaps=0))
        stage = decoder_stages.build_stages(run, data, None)[1][number]
    stage.module.to(run.device)
    return run, stage, EpochSteps(stage, [0], 0, 1, run.settings.accumulate)


@pytest.mark.parametrize(
    ("number", "whole", "values"),
    [
        (0, False, {}),
        (1, False, {}),
        (1, False, {"position": "fourpos", "span_weight": 0}),
        (1, True, {"context": "dialogue"}),
        (0, False, {"mentions": True}),
        (1, False, {"mentions": True}),
    ],
    ids=["pretraining", "training", "fourpos", "whole dialogues", "passages", "mentions"],
)
def test_a_replayed_step_has_the_losses_and_gradients_of_a_plain_one(
    tmp_path, recordings, number, whole, values
):
    records = list(corpus.labelled_as_a_whole(corpus.dialogues(120))) if whole else None
    run, stage, steps = stage_of(tmp_path, number, records, **values)
    runners = [
        StepRunner(
            stage.module,
            run.settings.model_copy(update={"cuda_graphs": flag}),
            run.accelerator,
            run.device,
        )
        for flag in (True, False)
    ]
    for index in range(len(steps)):
        results = []
        for runner in runners:
            losses = runner.accumulate(steps[index])
            results.append((losses, [p.grad.clone() for p in stage.module.parameters()]))
            stage.module.zero_grad()
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert 0 < len(recordings) <= len(steps) / 2


def test_a_replayed_step_dispatches_few_operators(tmp_path, recordings):
    run, stage, steps = stage_of(tmp_path)
    runner = StepRunner(stage.module, run.settings, run.accelerator, run.device)
    optimiser = Optimiser(stage, run.settings)
    for step in [steps[0], steps[0]]:
        with Recording() as outside:
            runner.accumulate(step)
            optimiser.step(1, 0.5)
    assert len(recordings) == 1
    assert sum(not operator.is_view for operator, *_ in outside.calls) <= 400


def test_workers_hand_over_many_micro_batches_with_few_open_files(tmp_path):
    run, stage, steps = stage_of(tmp_path, workers=2, accumulate=8)
    runner = StepRunner(stage.module, run.settings, run.accelerator, run.device)
    parcels = list(runner.load(steps, range(len(steps))))  # each keeps its files open
    assert len({parcel.data.data_ptr() for parcel in parcels}) == len(steps)
    for parcel in parcels:
        batches, _ = parcel.open()
        assert len(batches) > 1
        memory = {batch.encoder.layout.spans.untyped_storage().data_ptr() for batch in batches}
        assert memory == {batches[0].targets.inputs.untyped_storage().data_ptr()}
    torch.testing.assert_close(runner.accumulate(parcels[0]), runner.accumulate(steps[0]))
