"""Training the joint recognition and normalisation model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mgt.errors import InputError
from mgt.nn.pretrained import load_encoder, longest_input
from mgt.records import Report
from mgt.scores import Scores
from mgt.spans.batches import PassageBatch
from mgt.spans.codebook import Codebook
from mgt.spans.dictionary import HeldOut, Tagged
from mgt.spans.examples import PassageExamples
from mgt.spans.model import Scheme, SpanModel
from mgt.spans.renaming import renamed
from mgt.spans.scoring import score_mentions
from mgt.spans.settings import FIRST_FORMAT, SpanSettings
from mgt.spans.speller import Speller
from mgt.spans.subwords import Splitter
from mgt.spans.tagger import SpanTagger
from mgt.training.loop import Run
from mgt.training.stage import Stage

log = logging.getLogger(__name__)

TASKS = ("norm", "ner")  # the first that the corpus has chooses the epoch
THRESHOLDS = [step / 20 for step in range(4, 19)]


@dataclass(frozen=True)
class SpanCorpus:
    train: Sequence[Report]
    dev: Sequence[Report]
    unlabelled: Sequence[Report] = ()
    valid_codes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    words: Tagged = field(default_factory=dict)
    mentions_are_words: bool = False


class MaskedLanguageModel(nn.Module):
    """The encoder under its own language head, which scores the masked places alone."""

    def __init__(self, network: Any, model: SpanModel) -> None:
        super().__init__()
        self.network, self._inputs = network, model.plain_inputs

    def forward(self, batch: PassageBatch) -> dict[str, Tensor]:
        assert batch.masked_ids is not None
        with self.network.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, batch.text_tokens)
        ):
            logits = self.network(**self._inputs(batch)).logits
        if logits.ndim == 3:  # MobileBERT's head reads that layer's weights, and never calls it
            logits = logits.flatten(0, 1).index_select(0, batch.text_tokens)
        return {"masked tokens": F.cross_entropy(logits.float(), batch.masked_ids, reduction="sum")}


def train_span_model(
    corpus: SpanCorpus,
    out: Path,
    settings: SpanSettings,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Keep in `out` the model that scores best on the corpus's dev reports."""
    _check(corpus, settings)
    with Run(out, settings, resume, overwrite, device) as run:
        if run.began_in == 1:
            given = settings.model_dump(exclude_unset=True)
            run.settings = settings = SpanSettings.model_validate(FIRST_FORMAT | given)
        _train(run, settings, corpus)


def _codebook(corpus: SpanCorpus, settings: SpanSettings) -> Codebook:
    book = Codebook.build(
        corpus.valid_codes, corpus.train, settings.code_pattern, settings.min_reports
    )
    codes = {m.code for report in corpus.train for m in report.mentions if m.code}
    if invalid := sorted(codes - book.names.keys()):
        log.warning("not among the valid codes, so never predicted: %s", ", ".join(invalid))
    return book.with_names(corpus.words)


def _load(settings: SpanSettings) -> tuple[Any, Any]:
    network, tokenizer = load_encoder(
        settings.encoder, settings.dropout, with_language_head=settings.pretrain_epochs > 0
    )
    if settings.passage_tokens > (longest := longest_input(network.base_model, tokenizer)):
        raise InputError(
            f"passage_tokens={settings.passage_tokens} is more than the {longest} tokens that "
            f"{settings.encoder} reads; lower it with --set"
        )
    network.get_input_embeddings().requires_grad_(not settings.freeze_embeddings)
    if settings.activation_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    return network, tokenizer


def _train(run: Run, settings: SpanSettings, corpus: SpanCorpus) -> None:
    train, dev, unlabelled = corpus.train, corpus.dev, corpus.unlabelled
    codebook, held_out = _codebook(corpus, settings), None
    if corpus.words or corpus.mentions_are_words:
        held_out = HeldOut(corpus.words, train, corpus.mentions_are_words, settings.min_reports)
    network, tokenizer = _load(settings)
    backend = tokenizer.backend_tokenizer
    if run.began_in > 1:
        splitter, scheme = Splitter.learn(backend, train), Scheme.of(train)
    else:
        splitter, scheme = Splitter(backend, None), Scheme.asked_by(settings)
    dictionary = held_out.whole if held_out else None
    speller = (
        Speller.fit(codebook, train, settings.min_reports) if settings.spelling_weight else None
    )
    model = SpanModel(settings, network.base_model, splitter, codebook, scheme, dictionary, speller)
    if settings.compile:
        model.encoder.compile()

    def evaluate() -> dict[str, float]:
        thresholds = THRESHOLDS if settings.threshold is None else [settings.threshold]
        model.threshold = min(thresholds)
        found = run.share(SpanTagger([model], run.device, settings.precision).tag_reports, dev)
        model.threshold, scores = best_threshold(dev, found, thresholds)
        f1 = {f"{name} F1": scores[name]["f1"] for name in TASKS if name in scores}
        return f1 | {"threshold": model.threshold}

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
    others = renamed(train, corpus.valid_codes) if settings.rename_rate else []
    examples = PassageExamples(model, train, settings.empty_rate, held_out, others)
    stages.append(
        Stage(
            "train",
            model,
            settings.epochs,
            settings.learning_rate,
            examples.plan,
            examples.collate,
            evaluate if dev else None,
            dict.fromkeys(["heads.", "marks."], settings.head_learning_rate),
        )
    )
    words = [dictionary.describe()] if dictionary else []
    run.fit(stages, model.save, [*train, *dev, *unlabelled, codebook.codes, *words])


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
    totals = {t: sum(own[name]["f1"] for name in TASKS if name in own) for t, own in scores.items()}
    best = max(totals, key=lambda threshold: (totals[threshold], -abs(threshold - 0.5)))
    return best, scores[best]


def _check(corpus: SpanCorpus, settings: SpanSettings) -> None:
    types = {mention.type for report in corpus.train for mention in report.mentions}
    if not types:
        raise InputError("the training reports have no usable mention")
    if not corpus.dev and settings.threshold is None:
        raise InputError(
            "there is no dev report to choose the threshold on. Give some with --dev, or "
            "give the one that an earlier run chose, as in --set threshold=0.75"
        )
    if settings.questions and (unasked := sorted(types - settings.questions.keys())):
        raise InputError(
            f"no question for the entity type {', '.join(unasked)}. Give each type its "
            f"definition, as in --set 'questions.{unasked[0]}=...', or give no question at all"
        )
    if corpus.unlabelled and not settings.pretrain_epochs:
        raise InputError("unlabelled reports are for pre-training: add --set pretrain_epochs=1")
