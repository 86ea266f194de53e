"""Training the joint recognition and normalisation model."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mgt.errors import InputError
from mgt.records import Report
from mgt.scores import Scores
from mgt.spans.codebook import Codebook
from mgt.spans.examples import PassageExamples
from mgt.spans.model import PassageBatch, SpanModel, load_pretrained
from mgt.spans.scoring import score_mentions
from mgt.spans.settings import SpanSettings
from mgt.spans.tagger import SpanTagger
from mgt.training.loop import Run
from mgt.training.stage import Stage

log = logging.getLogger(__name__)

TASKS = ("norm", "ner")  # the first chooses the epoch
THRESHOLDS = [step / 20 for step in range(4, 19)]


class MaskedLanguageModel(nn.Module):
    """The encoder under its own language head, which scores the masked places alone."""

    def __init__(self, network: Any, model: SpanModel) -> None:
        super().__init__()
        self.network, self._inputs = network, model.inputs

    def forward(self, batch: PassageBatch) -> dict[str, Tensor]:
        assert batch.masked_ids is not None
        with self.network.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, batch.text_tokens)
        ):
            logits = self.network(**self._inputs(batch)).logits
        return {"masked tokens": F.cross_entropy(logits.float(), batch.masked_ids, reduction="sum")}


def train_span_model(
    train: Sequence[Report],
    dev: Sequence[Report],
    out: Path,
    settings: SpanSettings,
    valid_codes: Mapping[str, Sequence[str]] | None = None,
    unlabelled: Sequence[Report] = (),
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Train on `train`, and keep in `out` the model that scores best on `dev`."""
    with Run(out, settings, resume, overwrite, device) as run:
        _train(run, settings, train, dev, unlabelled, valid_codes or {})


def _train(
    run: Run,
    settings: SpanSettings,
    train: Sequence[Report],
    dev: Sequence[Report],
    unlabelled: Sequence[Report],
    valid_codes: Mapping[str, Sequence[str]],
) -> None:
    _check(train, dev, unlabelled, settings)
    codebook = Codebook.build(valid_codes, train, settings.code_pattern, settings.min_reports)
    codes = {mention.code for report in train for mention in report.mentions if mention.code}
    if invalid := sorted(codes - codebook.names.keys()):
        log.warning("not among the valid codes, so never predicted: %s", ", ".join(invalid))

    network, tokenizer = load_pretrained(settings, settings.pretrain_epochs > 0)
    network.get_input_embeddings().requires_grad_(not settings.freeze_embeddings)
    if settings.activation_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    model = SpanModel(settings, network.base_model, tokenizer.backend_tokenizer, codebook)
    if settings.compile:
        model.encoder.compile()

    def evaluate() -> dict[str, float]:
        thresholds = THRESHOLDS if settings.threshold is None else [settings.threshold]
        model.threshold = min(thresholds)
        found = run.share(SpanTagger(model, run.device, settings.precision).tag_reports, dev)
        model.threshold, scores = best_threshold(dev, found, thresholds)
        return {f"{name} F1": scores[name]["f1"] for name in TASKS} | {"threshold": model.threshold}

    stages = []
    if settings.pretrain_epochs:
        texts = PassageExamples(model, [*train, *unlabelled], empty_rate=1.0)
        stages.append(
            Stage(
                "pretrain",
                MaskedLanguageModel(network, model),
                settings.pretrain_epochs,
                settings.pretrain_learning_rate,
                texts.plan,
                partial(texts.collate_masked, mask_id=tokenizer.mask_token_id),
            )
        )
    examples = PassageExamples(model, train, settings.empty_rate)
    stages.append(
        Stage(
            "train",
            model,
            settings.epochs,
            settings.learning_rate,
            examples.plan,
            examples.collate,
            evaluate,
            {"heads.": settings.head_learning_rate},
        )
    )
    run.fit(stages, model.save, [*train, *dev, *unlabelled, codebook.codes])


def best_threshold(
    gold: Sequence[Report], found: Sequence[Report], thresholds: Sequence[float]
) -> tuple[float, dict[str, Scores]]:
    """The threshold that scores best, the nearest to one half among equals, and its scores.

    Sampling the empty sentences makes mentions look likelier than they are, by an amount that
    depends on the corpus.
    """
    truth = {str(index): report.mentions for index, report in enumerate(gold)}
    scores = {}
    for threshold in thresholds:
        kept = ([m for m in report.mentions if m.confidence >= threshold] for report in found)
        scores[threshold] = score_mentions(truth, dict(zip(truth, kept, strict=True)))
    best = max(scores, key=lambda t: (sum(scores[t][name]["f1"] for name in TASKS), -abs(t - 0.5)))
    return best, scores[best]


def _check(
    train: Sequence[Report],
    dev: Sequence[Report],
    unlabelled: Sequence[Report],
    settings: SpanSettings,
) -> None:
    types = {mention.type for report in train for mention in report.mentions}
    if not types:
        raise InputError("the training reports have no usable mention")
    if not dev:
        raise InputError("there is no usable dev report")
    if unasked := sorted(types - settings.questions.keys()):
        raise InputError(
            f"no question for the entity type {', '.join(unasked)}. Give each type its "
            f"definition: --set 'questions.{unasked[0]}=...'"
        )
    if unlabelled and not settings.pretrain_epochs:
        raise InputError("unlabelled reports are for pre-training: add --set pretrain_epochs=1")
