"""Training MGT, from nothing or from a trained model."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.prediction.evaluation import Judge, is_labelled, summarise
from mgt.dialogue.settings import RECIPES, DialogueSettings
from mgt.dialogue.statuses import with_standard_statuses
from mgt.dialogue.training.answer_swaps import with_swapped_answers
from mgt.dialogue.training.examples import DialogueExamples, with_matched_spans
from mgt.dialogue.training.pretraining import MaskedExamples, MaskedLatticeModel
from mgt.dialogue.windows import has_windows, window_breaks, window_of
from mgt.errors import InputError
from mgt.records import Dialogue
from mgt.text.lattice import build_lattice
from mgt.text.lexicon import normalise
from mgt.text.segmenter import Segmenter
from mgt.text.vocabulary import NUMERIC, Vocabulary
from mgt.training.loop import Run
from mgt.training.settings import LoopSettings, read_recipe, validate
from mgt.training.stage import Stage

log = logging.getLogger(__name__)

# The weights of a trained model are shaped by these, so fine-tuning cannot change them.
SHAPE = (
    "tokens",
    "position",
    "width",
    "heads",
    "feed_forward",
    "encoder_layers",
    "decoder_layers",
    "mention_tokens",
)
FEWEST_STEPS = 40  # in an epoch, or a small corpus would hardly move the weights
SMALLEST_BATCH = 256
MOSTLY_PLACED = 0.8  # with this share of findings named in the text, matched windows can be trusted


def choose_settings(
    train: Sequence[Dialogue],
    recipe: str | Path | None = None,
    values: Mapping[str, Any] | None = None,
    start: MGT | None = None,
) -> DialogueSettings:
    """`values` over the recipe, over what suits the data and the model to start from."""
    given = (read_recipe(recipe, RECIPES) if recipe else {}) | dict(values or {})
    chosen: dict[str, Any] = {}
    if start is not None:
        inherited = start.settings.model_dump(exclude=set(LoopSettings.model_fields))
        chosen = ({key: inherited[key] for key in SHAPE} if recipe else inherited) | {
            "pretrain_epochs": 0
        }
    settings = validate(DialogueSettings, chosen | given)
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
    # A character is about two tokens, and each is read in five windows.
    repeats = 2 if (chosen | given).get("context") == "dialogue" else 10
    tokens = repeats * sum(len(message.text) for dialogue in train for message in dialogue.messages)
    chosen["batch_tokens"] = min(settings.batch_tokens, max(tokens // FEWEST_STEPS, SMALLEST_BATCH))
    settings = validate(DialogueSettings, chosen | given)
    for key in SHAPE:
        if start is not None and getattr(settings, key) != (fixed := getattr(start.settings, key)):
            raise InputError(
                f"setting {key}: the model of --init has {key}={fixed}, which cannot change"
            )
    return settings


def train_dialogue_model(
    train: Sequence[Dialogue],
    dev: Sequence[Dialogue],
    out: Path,
    settings: DialogueSettings,
    start: MGT | None = None,
    unlabelled: Sequence[Dialogue] = (),
    lexicon: Iterable[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Train on `train`, and keep in `out` the model that scores best on `dev`."""
    for name, dialogues in (("training", train), ("dev", dev)):
        if bare := [dialogue.id for dialogue in dialogues if not is_labelled(dialogue)]:
            raise InputError(
                f"{len(bare)} of {len(dialogues)} {name} dialogues have no labels, the first being "
                f'{bare[0]}. Give one without findings "labels": [], or pass it as --unlabelled'
            )
    train, unlabelled = (
        _apart_from(dev, train, "training"),
        _apart_from(dev, unlabelled, "unlabelled"),
    )
    with Run(out, settings, resume, overwrite, device) as run:
        if run.began_in > 1:
            train = list(map(with_standard_statuses, train))
        model, stages = build_stages(run, train, dev, start, unlabelled, lexicon, aliases or {})
        data = [*train, *dev, *unlabelled, model.vocabulary.entries, model.labels]
        run.fit(stages, model.save, data)


def build_stages(
    run: Run,
    train: Sequence[Dialogue],
    dev: Sequence[Dialogue],
    start: MGT | None,
    unlabelled: Sequence[Dialogue],
    lexicon: Iterable[str],
    aliases: Mapping[str, Sequence[str]],
) -> tuple[MGT, list[Stage]]:
    """A model for this data, and its pre-training and training."""
    settings = run.settings
    assert isinstance(settings, DialogueSettings)
    labels = (start.labels if start else LabelSet()).extended(train, aliases)
    if not labels.terms:
        raise InputError("the training dialogues have no finding to learn from")
    reads_windows = any(map(has_windows, train))
    if settings.match_names:
        train = [with_matched_spans(dialogue, labels) for dialogue in train]
        reads_windows |= _share_placed(train) >= MOSTLY_PLACED
    terms = {
        *lexicon,
        *labels.terms,
        *(name for names in labels.aliases.values() for name in names),
    }
    if run.began_in > 1:
        distinct, floor = list({_text_of(d): d for d in train}.values()), None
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
    texts = MaskedExamples(settings, encoded)
    swapped = with_swapped_answers(train, settings.answer_swaps, settings.seed)
    examples = DialogueExamples(
        model,
        [*zip(train, encoded, strict=False), *((d, model.prepare(d.messages)) for d in swapped)],
    )
    judge = Judge(model, 1, settings.precision)
    prepared = [judge.prepare(dialogue) for dialogue in dev]

    def evaluate() -> dict[str, float]:
        scores = summarise(run.share(judge.compare, prepared))
        return {f"{name} F1": scores[name]["f1"] for name in ("full", "term")}

    language_model = MaskedLatticeModel(model.encoder)
    return model, [
        Stage(
            "pretrain",
            language_model,
            settings.pretrain_epochs,
            settings.pretrain_learning_rate,
            texts.plan,
            texts.collate,
        ),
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


def _text_of(dialogue: Dialogue) -> tuple[str, ...]:
    return tuple(message.text for message in dialogue.messages)


def _apart_from(
    dev: Sequence[Dialogue], dialogues: Sequence[Dialogue], name: str
) -> Sequence[Dialogue]:
    held_out = set(map(_text_of, dev))
    kept = [dialogue for dialogue in dialogues if _text_of(dialogue) not in held_out]
    if 2 * len(kept) < len(dialogues):
        log.warning("most %s dialogues are also in dev, so dev scores will flatter the model", name)
        return dialogues
    if len(kept) < len(dialogues):
        log.warning(
            "%d %s dialogues are also in dev and are left out", len(dialogues) - len(kept), name
        )
    return kept
