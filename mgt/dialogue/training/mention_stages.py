"""A mention model for some data, and the stages that train it."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from mgt.dialogue.labels import labels_of
from mgt.dialogue.mentions.encoders import LatticeEncoder, PretrainedEncoder, character_embeddings
from mgt.dialogue.mentions.judge import MentionJudge
from mgt.dialogue.mentions.model import MentionModel, lattice_of, segmenter_for
from mgt.dialogue.mentions.passages import PackedPassages, in_plain_form
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.mentions.terms import Terms, term_by_name
from mgt.dialogue.scoring import dev_scores
from mgt.dialogue.training.corpus import Corpus, text_of
from mgt.dialogue.training.grammar import STATUSES
from mgt.dialogue.training.marked_examples import MarkedExamples
from mgt.dialogue.training.marking import marked, renamed, share_named
from mgt.dialogue.training.pretraining import pretraining
from mgt.dialogue.training.subjects import ANY_TERM, Subjects
from mgt.dialogue.training.variations import varied
from mgt.errors import InputError
from mgt.records import Dialogue
from mgt.text.lattice import CHARACTER
from mgt.text.plain import name_key
from mgt.text.segmenter import Segmenter
from mgt.text.vocabulary import NUMERIC, Vocabulary
from mgt.training.loop import Run
from mgt.training.stage import Stage

log = logging.getLogger(__name__)

NEW_CLASS_HASTE = 8


def build_stages(
    run: Run, corpus: Corpus, start: MentionModel | None, teacher: MentionModel | None
) -> tuple[MentionModel, list[Stage]]:
    settings = run.settings
    assert isinstance(settings, MentionSettings)
    tuned = start if start and start.has_learned else None
    listed = term_by_name(corpus.terms)
    spellings = {label.term for dialogue in corpus.train for label in labels_of(dialogue)}
    standard = {term: listed.get(name_key(term), ANY_TERM) for term in spellings if listed}
    if outside := sorted(term for term, name in standard.items() if name == ANY_TERM):
        log.warning(
            "these labels are not in --terms, and teach only statuses: %s", " ".join(outside)
        )
    train = [renamed(in_plain_form(dialogue), standard) for dialogue in corpus.train]
    unlabelled = list(map(in_plain_form, corpus.unlabelled))
    terms, own = _terms(train, corpus, start.terms if start else Terms(), settings.min_dialogues)
    if (share := share_named(train, terms.with_names(own))) < 0.8:
        log.warning(
            "the text names only %.0f%% of the findings; give more names with --terms", 100 * share
        )
    taught = [*marked(train, terms.with_names(own), tuned)]
    if teacher:
        taught += marked(unlabelled, {}, teacher)
    subjects = Subjects(terms, corpus.names)
    model = _model(settings, terms, [*train, *unlabelled], corpus.lexicon, subjects, start)
    if tuned:
        _keep_rows(model.heads.parts[0], len(tuned.terms.term_ids))
    if settings.compile and isinstance(model.encoder, LatticeEncoder):
        for layer in model.encoder.layers:
            layer.compile(dynamic=True)
    examples = MarkedExamples(model, taught, subjects)
    judge = MentionJudge(model, corpus.dev, None, settings.min_confidence, settings.precision)
    dev, first_calibration = list(map(judge.prepare, corpus.dev)), model.calibration

    def evaluate() -> dict[str, float]:
        readings = run.share(judge.read, dev)
        model.calibration = judge.calibration(readings, first_calibration)
        return dev_scores(list(map(judge.compare, readings)))

    rates = {"encoder.": settings.encoder_learning_rate} if settings.encoder or tuned else {}
    if tuned:  # a new term or status starts from nothing
        rates["heads.parts."] = NEW_CLASS_HASTE * settings.learning_rate
    stages = [
        Stage(
            "train",
            model,
            settings.epochs,
            settings.learning_rate,
            examples.plan,
            examples.collate,
            evaluate,
            rates,
        )
    ]
    if isinstance(model.encoder, LatticeEncoder) and settings.pretrain_epochs:
        passages = [p for d in (*train, *unlabelled) for p in model.passages(model.prepare(d))]
        stages.insert(0, pretraining(model.encoder, settings, lambda _: passages, PackedPassages))
    return model, stages


def _terms(
    train: Sequence[Dialogue], corpus: Corpus, known: Terms, floor: int
) -> tuple[Terms, list[str]]:
    """What the model will know, and which of the terms are this corpus's own."""
    labelled = {label.term for dialogue in train for label in labels_of(dialogue)} - {ANY_TERM}
    given = {**corpus.aliases, **corpus.terms}
    own = {term: list(given.get(term, ())) for term in (*given, *sorted(labelled))}
    if not own:
        raise InputError("the training dialogues have no finding to learn from")
    old, learned = known.with_names(known.labels.terms), _frequent_mentions(train, floor)
    old_names = term_by_name(old)
    for name, term in learned.items():
        if name in old_names and term not in old:  # the user's term for something known
            own[term].append(name)
    names = {
        term: list(dict.fromkeys([*old.get(term, ()), *own.get(term, ())])) for term in old | own
    }
    labels = known.labels.extended(train, {})
    # Where statuses are the standard ones, the invented exchanges need all three.
    standard = [STATUSES[sign] for sign in "+-?"] * ("present" in labels.statuses)
    labels = replace(
        labels,
        terms=list(names),
        statuses=list(dict.fromkeys([*labels.statuses, *standard])),
        aliases={term: others for term, others in names.items() if others},
    )
    ours = term_by_name(own)
    replaced = [
        term
        for term in old
        if term not in own
        and (term in known.replaced or ours.keys() & set(map(name_key, known.synonyms(term))))
    ]
    return Terms(labels, known.learned | learned, replaced), list(own)


def _frequent_mentions(train: Sequence[Dialogue], floor: int) -> dict[str, str]:
    """Those of at least `floor` different dialogues, each with its usual term."""
    uses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for dialogue in {text_of(d): d for d in train}.values():
        spans = ((m.text, s) for m in dialogue.messages for s in m.spans or ())
        for name, term in {name_key(t[s.start : s.end]): s.label.term for t, s in spans}.items():
            uses[name].update([term] * (term != ANY_TERM))
    return {
        name: terms.most_common(1)[0][0]
        for name, terms in sorted(uses.items())
        if name and terms.total() >= floor and not NUMERIC.search(name)
    }


def _model(
    settings: MentionSettings,
    terms: Terms,
    texts: Sequence[Dialogue],
    lexicon: Sequence[str],
    subjects: Subjects,
    start: MentionModel | None,
) -> MentionModel:
    # Names that no span taught stay out: as new words they would change how known text is cut.
    words = {
        *terms.learned,
        *map(name_key, lexicon),
        *(start.segmenter.lexicon.terms if start else ()),
    }
    segmenter = segmenter_for(settings, [word for word in words if len(word) > 1])
    if start and isinstance(start.encoder, PretrainedEncoder):
        encoder = PretrainedEncoder.unfilled(settings, start.encoder.configuration)
        model = MentionModel(settings, segmenter, start.vocabulary, terms, encoder)
    elif settings.encoder:
        encoder, vocabulary = PretrainedEncoder.adapt(settings)
        model = MentionModel(settings, segmenter, vocabulary, terms, encoder)
    else:
        model = _lattice_model(settings, terms, texts, segmenter, subjects, start)
    if start:
        model.start_from(start)
    elif isinstance(model.encoder, LatticeEncoder):
        model.encoder.start_nearsighted()
    return model


def _keep_rows(classifier: nn.Module, count: int) -> None:
    """Adam would steadily push down each old term that the new data does not have."""
    for weight in classifier.parameters():
        weight.register_hook(lambda grad: torch.cat([0 * grad[:count], grad[count:]]))


def _lattice_model(
    settings: MentionSettings,
    terms: Terms,
    texts: Sequence[Dialogue],
    segmenter: Segmenter,
    subjects: Subjects,
    start: MentionModel | None,
) -> MentionModel:
    characters = settings.exchanges * sum(len(m.text) for d in texts for m in d.messages)
    invented = varied(
        (), subjects, terms.status_ids, 0, round(characters), random.Random(settings.seed)
    )
    vocabulary, names = (
        start.vocabulary if start else Vocabulary(),
        set(map(name_key, terms.labels.terms)),
    )
    # Counted apart, or invented text could lift one patient's word over the floor.
    for dialogues in (texts, invented):
        lattices = [lattice_of(dialogue, segmenter) for dialogue in dialogues]
        vocabulary = vocabulary.extended(lattices, settings.min_dialogues, names)
    if start or not settings.embeddings_from:
        return MentionModel(settings, segmenter, vocabulary, terms)
    known = character_embeddings(settings.embeddings_from)
    vocabulary = Vocabulary(
        list(dict.fromkeys([*vocabulary.entries, *((CHARACTER, c) for c in known)]))
    )
    model = MentionModel(settings, segmenter, vocabulary, terms)
    assert isinstance(model.encoder, LatticeEncoder)
    model.encoder.borrow_embeddings(vocabulary, known)
    return model
