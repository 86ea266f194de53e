"""Training a dialogue model of either kind, from nothing or from a trained one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mgt.dialogue.labels import labels_of
from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.passages import in_plain_form
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.settings import RECIPES, DialogueSettings
from mgt.dialogue.statuses import with_standard_statuses
from mgt.dialogue.training import decoder_stages, mention_stages
from mgt.dialogue.training.corpus import Corpus
from mgt.dialogue.training.marking import share_named
from mgt.errors import InputError
from mgt.training.loop import Run
from mgt.training.settings import LoopSettings, read_recipe, validate

log = logging.getLogger(__name__)

Model = MentionModel | MGT
Settings = MentionSettings | DialogueSettings

# The weights of a trained model are shaped by these, so fine-tuning cannot change them.
SHAPE = {"tokens", "position", "width", "heads", "feed_forward", "encoder_layers", "decoder_layers"}
SHAPE |= {"mention_tokens", "encoder", "words"}
DECODERS_OWN = set(DialogueSettings.model_fields) - set(MentionSettings.model_fields)
FINE_TUNING = {"epochs": 4, "learning_rate": 5e-4, "encoder_learning_rate": 2e-5, "exchanges": 1.0}
PRETRAINED = {
    "epochs": 3,
    "learning_rate": 5e-4,
    "exchanges": 0.5,
    "turn_layers": 0,
    "unknown_characters": 0.0,
    "unknown_words": 0.0,
    "average": 0.0,
    "cuda_graphs": False,
}
PRETRAIN_EPOCHS = 4
FEWEST_STEPS = 40  # in an epoch, or a small corpus would hardly move the weights
SMALLEST_BATCH = 256
RARELY_NAMED = 0.5


def choose_settings(
    corpus: Corpus,
    recipe: str | Path | None = None,
    values: Mapping[str, Any] | None = None,
    start: Model | None = None,
) -> Settings:
    """`values` over the recipe, over what suits the data and the model to start from."""
    given = (read_recipe(recipe, RECIPES) if recipe else {}) | dict(values or {})
    has_decoder = _wants_decoder(given.pop("model", None), given, corpus, start)
    chosen: dict[str, Any] = {}
    if start is not None:
        inherited = start.settings.model_dump(exclude=set(LoopSettings.model_fields))
        chosen = {key: v for key, v in inherited.items() if key in SHAPE or not recipe}
        chosen["pretrain_epochs"] = 0
    if has_decoder:
        if given.get("encoder") or corpus.terms or corpus.names:
            raise InputError(
                "--encoder, --terms and --names are for the mention model, not a decoder"
            )
        chosen |= decoder_stages.suited_settings(corpus.train, chosen, given)
        repeats = 2.0 if (chosen | given).get("context") == "dialogue" else 10  # in five windows
    else:
        if unused := sorted(DECODERS_OWN & set(given)):
            log.warning("this model has no decoder, so %s has no effect", ", ".join(unused))
        given = {key: value for key, value in given.items() if key not in unused}
        if (chosen | given).get("encoder"):
            chosen = PRETRAINED | chosen
        elif start is None and (corpus.unlabelled or str(given.get("epochs")) == "0"):
            chosen["pretrain_epochs"] = PRETRAIN_EPOCHS
        is_tuning = isinstance(start, MentionModel) and start.has_learned
        chosen, repeats = chosen | (FINE_TUNING if is_tuning else {}), 2
    kind = DialogueSettings if has_decoder else MentionSettings
    tokens = int(repeats * sum(len(m.text) for dialogue in corpus.train for m in dialogue.messages))
    largest = kind.model_fields["batch_tokens"].default
    chosen["batch_tokens"] = min(largest, max(tokens // FEWEST_STEPS, SMALLEST_BATCH))
    settings: Settings = validate(kind, chosen | given)  # type: ignore[assignment]
    for key, fixed in start.settings if start else ():
        if key in SHAPE and getattr(settings, key) != fixed:
            raise InputError(
                f"setting {key}: the model of --init has {key}={fixed}, which cannot change"
            )
    return settings


def _wants_decoder(
    named: object, given: Mapping[str, Any], corpus: Corpus, start: Model | None
) -> bool:
    if named not in (None, "mentions", "decoder"):
        raise InputError(f"setting model={named}: use mentions or decoder")
    if start is not None:
        if named and (named == "decoder") != isinstance(start, MGT):
            raise InputError(
                f"the recipe or --set has model={named}, and the model of --init is of the other "
                "kind; leave one of them out"
            )
        return isinstance(start, MGT)
    if named:
        return named == "decoder"
    if DECODERS_OWN & set(given):
        return True
    if given.get("encoder") or corpus.terms:
        return False
    names = {x.term: corpus.aliases.get(x.term, ()) for d in corpus.train for x in labels_of(d)}
    if share_named(list(map(in_plain_form, corpus.train)), names) >= RARELY_NAMED:
        return False
    log.info("the labels have no spans and the text rarely names their terms, so model=decoder")
    return True


def train_dialogue_model(
    corpus: Corpus,
    out: Path,
    settings: Settings,
    start: Model | None = None,
    teacher: Model | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Keep in `out` the model that scores best on the corpus's dev dialogues."""
    corpus = corpus.checked()
    if isinstance(teacher, MGT) or (teacher and isinstance(settings, DialogueSettings)):
        raise InputError("--teacher needs two mention models, and one of these has a decoder")
    if teacher and not corpus.unlabelled:
        raise InputError("--teacher labels the --unlabelled dialogues, and there are none")
    with Run(out, settings, resume, overwrite, device) as run:
        if run.began_in > 1:
            corpus = replace(corpus, train=list(map(with_standard_statuses, corpus.train)))
        data: list[object] = [*corpus.train, *corpus.dev, *corpus.unlabelled]
        model: Model
        if isinstance(settings, MentionSettings):
            assert not isinstance(start, MGT)
            model, stages = mention_stages.build_stages(run, corpus, start, teacher)
            data += [model.vocabulary.entries, model.terms, corpus.names]
        else:
            assert not isinstance(start, MentionModel)
            model, stages = decoder_stages.build_stages(run, corpus, start)
            data += [model.vocabulary.entries, model.labels]
        run.fit(stages, model.save, data)
