"""A decoder model for some data, and the stages that train it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.model.samples import Encoded, Packed, Sample
from mgt.dialogue.prediction.evaluation import Judge
from mgt.dialogue.scoring import dev_scores
from mgt.dialogue.settings import DialogueSettings
from mgt.dialogue.training.answer_swaps import with_swapped_answers
from mgt.dialogue.training.corpus import Corpus, text_of
from mgt.dialogue.training.examples import DialogueExamples, with_matched_spans
from mgt.dialogue.training.pretraining import pretraining
from mgt.dialogue.windows import WINDOW_TURNS, has_windows, window_breaks, window_of
from mgt.errors import InputError
from mgt.records import Dialogue
from mgt.text.lattice import build_lattice
from mgt.text.lexicon import normalise
from mgt.text.segmenter import Segmenter
from mgt.text.vocabulary import NUMERIC, Vocabulary
from mgt.training.loop import Run
from mgt.training.settings import validate
from mgt.training.stage import Stage

log = logging.getLogger(__name__)

MOSTLY_PLACED = 0.8  # with this share of findings named in the text, matched windows can be trusted


def suited_settings(
    train: Sequence[Dialogue], inherited: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that the data's kind of labels calls for."""
    settings, chosen = validate(DialogueSettings, {**inherited, **given}), dict[str, Any]()
    if any(d.labels and not has_windows(d) for d in train):
        if given.get("context") == "window":
            raise InputError(
                "context=window needs window or span labels, and some dialogues are "
                "labelled only as a whole"
            )
        if settings.context == "window":
            log.info("some dialogues are labelled only as a whole, so context=dialogue")
        chosen["context"] = "dialogue"
    if not _has_placed_spans(train):  # heads that learn from matched names miss other wordings
        chosen["span_vote"] = min(settings.span_vote, 0.5)
    return chosen


def build_stages(run: Run, corpus: Corpus, start: MGT | None) -> tuple[MGT, list[Stage]]:
    settings, train, unlabelled = run.settings, corpus.train, corpus.unlabelled
    assert isinstance(settings, DialogueSettings)
    labels = (start.labels if start else LabelSet()).extended(train, corpus.aliases)
    if not labels.terms:
        raise InputError("the training dialogues have no finding to learn from")
    reads_windows = any(map(has_windows, train))
    if settings.match_names:
        train = [with_matched_spans(dialogue, labels) for dialogue in train]
        reads_windows |= _share_placed(train) >= MOSTLY_PLACED
    terms = {
        *corpus.lexicon,
        *labels.terms,
        *(name for names in labels.aliases.values() for name in names),
    }
    if run.began_in > 1:
        distinct, floor = list({text_of(d): d for d in train}.values()), None
        terms |= _frequent_mentions(distinct, settings.min_dialogues)
    else:
        floor = _first_formats_floor(settings, len(train) + len(unlabelled))
        terms |= _frequent_mentions(train, _first_formats_floor(settings, len(train)))
        log.warning("this run began in a release that may store rare words in the model folder")
    # As a term, one character would only break up the longer words that have it.
    segmenter = Segmenter(
        [*(start.segmenter.lexicon.terms if start else ()), *(t for t in terms if len(t) > 1)]
    )
    lattices = [
        build_lattice(d.messages, segmenter, window_breaks(d)) for d in (*train, *unlabelled)
    ]
    vocabulary = (start.vocabulary if start else Vocabulary()).extended(
        lattices, settings.min_dialogues, set(map(normalise, labels.terms)), floor
    )
    has_spans = settings.span_weight > 0 and settings.tokens != "words"
    has_spans &= _has_placed_spans(train)
    model = MGT(settings, segmenter, vocabulary, labels, has_spans, reads_windows)
    if start:
        model.start_from(start)
    if settings.compile:
        for layer in model.encoder.layers:
            layer.compile(dynamic=True)
    encoded = [model.look_up(lattice) for lattice in lattices]
    swapped = with_swapped_answers(train, settings.answer_swaps, settings.seed)
    examples = DialogueExamples(
        model,
        [*zip(train, encoded, strict=False), *((d, model.prepare(d.messages)) for d in swapped)],
    )
    judge = Judge(model, 1, settings.precision)
    prepared = [judge.prepare(dialogue) for dialogue in corpus.dev]

    def evaluate() -> dict[str, float]:
        return dev_scores(run.share(judge.compare, prepared))

    return model, [
        pretraining(model.encoder, settings, partial(_each_turn_once, settings, encoded), Packed),
        Stage(
            "train",
            model,
            settings.epochs,
            settings.learning_rate,
            examples.plan,
            examples.collate,
            evaluate,
        ),
    ]


def _has_placed_spans(dialogues: Sequence[Dialogue]) -> bool:
    return any(s.start < s.end for d in dialogues for m in d.messages for s in m.spans or ())


def _share_placed(dialogues: Sequence[Dialogue]) -> float:
    placed = sum(len(set(window_of(d.messages, 0, len(d.messages)).labels)) for d in dialogues)
    return placed / max(sum(len(d.labels or ()) for d in dialogues), 1)


def _first_formats_floor(settings: DialogueSettings, dialogues: int) -> int:
    """A checkpoint of format 1 resumes only with the vocabulary that this gave it."""
    return min(settings.min_dialogues, 1 + dialogues // 50)


def _frequent_mentions(train: Sequence[Dialogue], floor: int) -> set[str]:
    seen = Counter(
        mention
        for dialogue in train
        for mention in {
            normalise(m.text[s.start : s.end]) for m in dialogue.messages for s in m.spans or ()
        }
    )
    return {
        mention for mention, count in seen.items() if count >= floor and not NUMERIC.search(mention)
    }


def _each_turn_once(
    settings: DialogueSettings, dialogues: Sequence[Encoded], random: np.random.Generator
) -> list[Sample]:
    """In its whole dialogue, or in a run of five turns."""
    samples = []
    for dialogue in dialogues:
        turns = dialogue.lattice.turns
        cuts = {0, turns}
        if settings.context == "window":
            cuts.update(range(random.integers(WINDOW_TURNS), turns, WINDOW_TURNS))
        samples += [Sample(dialogue, run, []) for run in pairwise(sorted(cuts))]
    return samples
