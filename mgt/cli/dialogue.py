"""`mgt extract`, `mgt evaluate` and `mgt train`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mgt.cli.options import (
    AsJson,
    Assignments,
    ColumnMap,
    Device,
    Encoding,
    Out,
    Overwrite,
    ReplaceOutput,
    Resume,
    ResumeOutput,
    Separator,
    SkipBad,
    Skipped,
    SpeakerMap,
    importing_torch,
    pairs_of,
)
from mgt.cli.tables import print_json, print_scores
from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.readers.dialogues import dialogue_files, read_as_written, read_files
from mgt.errors import InputError
from mgt.io.files import File
from mgt.io.results import Destination
from mgt.io.writing import refuse_input
from mgt.records import Dialogue

if TYPE_CHECKING:
    from mgt.dialogue.prediction.predictors import Result

BINARY_SUFFIXES = (".xlsx", ".xls", ".docx", ".parquet")

Model = Annotated[
    str | None,
    Option(metavar="DIR|NAME", help="A model's folder or Hub name. The shipped one if not given."),
]
Beam = Annotated[int | None, Option(min=1, help="The beam width, for a model with a decoder.")]
Terms = Annotated[
    Path | None,
    Option(metavar="FILE", help="Your own terms: on each line a term, then its other names."),
]
MinConfidence = Annotated[
    float | None,
    Option(min=0, max=1, help="Leave out less sure findings. The model has a default."),
]


class Format(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"
    html = "html"


class Field(StrEnum):
    term = "term"
    status = "status"


def extract(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="Transcripts, tables, JSON, folders or archives; - is standard input.",
        ),
    ],
    model: Model = None,
    terms: Terms = None,
    min_confidence: MinConfidence = None,
    format: Annotated[
        Format | None, Option(help="If not given, the suffix of -o decides, or else a table.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE")] = None,
    overwrite: ReplaceOutput = False,
    resume: ResumeOutput = False,
    skip_bad: SkipBad = False,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
    column: ColumnMap = None,
    separator: Separator = None,
    beam: Beam = None,
    device: Device = None,
) -> None:
    """Find the medical terms of each dialogue, with their status and evidence."""
    from mgt.dialogue.writers import forms
    from mgt.io.progress import counted

    suffix = output.suffix.lower().lstrip(".") if output else ""
    if format is None and f".{suffix}" in BINARY_SUFFIXES:
        raise InputError(f"-o cannot write .{suffix}; use .csv, which Excel opens, or .jsonl")
    format = format or Format.__members__.get(suffix, Format.table)
    inputs, skipped = dialogue_files(files, encoding), Skipped()
    at_terminal = output is None and sys.stdout.isatty()
    known = forms(at_terminal)
    names = _terms(terms, encoding)
    sources = [*(file.source for file in inputs), *filter(None, [terms])]
    destination = Destination(output, sources, overwrite, resume)
    destination.check(known.values())
    conventions = _conventions(speaker, column, separator)
    dialogues = _read(inputs, conventions, skipped if skip_bad else None)
    with importing_torch():
        from mgt.dialogue.prediction.extractor import Extractor, find_model
        from mgt.io.model_folder import identity_of

    folder = find_model(model)
    extractor = Extractor.load(folder, device, beam, terms=names, min_confidence=min_confidence)

    def work(remaining: Iterable[Dialogue]) -> Iterator["Result"]:
        results = extractor.results(remaining, with_focus=format == Format.html)
        return counted(results, "dialogues", show=not at_terminal)

    identity = f"{identity_of(folder)} {format} {extractor.predictor.options}"
    destination.write(dialogues, work, known[format], identity, skipped)


def evaluate(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled dialogues.")],
    model: Model = None,
    terms: Terms = None,
    min_confidence: MinConfidence = None,
    as_json: AsJson = False,
    by: Annotated[list[Field] | None, Option(help="Break the score down. Repeatable.")] = None,
    skip_bad: SkipBad = False,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
    column: ColumnMap = None,
    separator: Separator = None,
    beam: Beam = None,
    device: Device = None,
) -> None:
    """Score a model on labelled dialogues, by window and by dialogue."""
    conventions = _conventions(speaker, column, separator)
    dialogues = _read(dialogue_files(data, encoding), conventions, Skipped() if skip_bad else None)
    names = _terms(terms, encoding)
    with importing_torch():
        from mgt.dialogue.prediction.extractor import Extractor
        from mgt.io.progress import counted

    fields = [field.value for field in by or ()]
    extractor = Extractor.load(model, device, beam, terms=names, min_confidence=min_confidence)
    scores = extractor.evaluate(counted(dialogues, "dialogues"), fields)
    if as_json:
        print_json(scores)
        return
    if scores["context"] == "dialogue" and scores["windows"]:
        print(
            "This model sees text beyond each window, so its scores are not the paper's protocol."
        )
    for unit, level in (("windows", scores), ("dialogues", scores["dialogue"])):
        if level[unit]:
            print_scores(f"{level[unit]:,} {unit}", {"Term": level["term"], "Full": level["full"]})
    for field in fields:
        print_scores(f"Full, by {field}", scores[f"by_{field}"])


def train(
    data: Annotated[list[Path], Argument(metavar="TRAIN...", help="Labelled dialogues.")],
    dev: Annotated[list[Path], Option(help="Labelled dialogues that choose the best epoch.")],
    out: Out,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME|FILE.toml", help="default, decoder, paper, or a file of settings."),
    ] = None,
    assignments: Assignments = None,
    init: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="Fine-tune this model; `default` is the shipped one."),
    ] = None,
    encoder: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="Build on this pretrained encoder of the BERT family."),
    ] = None,
    terms: Terms = None,
    names: Annotated[
        list[Path] | None, Option(help="Names of other symptoms and diseases to practise on.")
    ] = None,
    teacher: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="A model that labels the --unlabelled dialogues."),
    ] = None,
    unlabelled: Annotated[list[Path] | None, Option(help="More dialogues to pre-train on.")] = None,
    lexicon: Annotated[list[Path] | None, Option(help="Terms to keep whole, one a line.")] = None,
    aliases: Annotated[Path | None, Option(help="JSON: each term's other names.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
    column: ColumnMap = None,
    separator: Separator = None,
) -> None:
    """Train a model on labelled dialogues."""
    from mgt.dialogue.readers.chunyu import read_aliases
    from mgt.text.lexicon import read_lexicon
    from mgt.training.settings import parse_assignments

    values = parse_assignments(assignments or ()) | ({"encoder": encoder} if encoder else {})
    conventions = _conventions(speaker, column, separator)
    training, held_out, texts = (
        [
            d
            for path in paths
            for d in read_as_written(dialogue_files([path], encoding), conventions)
        ]
        for paths in (data, dev, unlabelled or ())
    )
    words, others = (
        [term for path in paths or () for term in read_lexicon(path, encoding)]
        for paths in (lexicon, names)
    )
    other_names = read_aliases(aliases, encoding) if aliases else {}
    listed = _terms(terms, encoding) or {}

    with importing_torch():
        from mgt.dialogue.prediction.extractor import find_model, load_model
        from mgt.dialogue.training.corpus import Corpus
        from mgt.dialogue.training.first_release import is_resuming_from, shipped_then
        from mgt.dialogue.training.train import choose_settings, train_dialogue_model

    corpus = Corpus(training, held_out, texts, words, other_names, listed, others)
    refuse_input(out, [find_model(name) for name in (init, teacher) if name])
    start, labeller = (load_model(find_model(name)) if name else None for name in (init, teacher))
    if resume and is_resuming_from(out):
        values["model"] = "decoder"
        start = shipped_then() if init == "default" and not Path(init).exists() else start
    settings = choose_settings(corpus, recipe, values, start)
    train_dialogue_model(corpus, out, settings, start, labeller, resume, overwrite, device)


def _terms(path: Path | None, encoding: str) -> dict[str, list[str]] | None:
    from mgt.dialogue.term_lists import read_terms

    return read_terms(path, encoding) if path else None


def _conventions(
    speakers: list[str] | None, columns: list[str] | None, separator: str | None
) -> Conventions:
    return Conventions(
        pairs_of(speakers, "--speaker takes NAME=ROLE, such as 护士=doctor"),
        pairs_of(columns, "--column takes FIELD=NAME, such as dialogue_id=就诊号"),
        separator,
    )


def _read(
    files: Sequence[File], conventions: Conventions, skipped: Skipped | None
) -> Iterator[Dialogue]:
    """The first dialogue is read at once, so most bad input fails before a model loads."""
    if skipped is None:
        stream = read_files(files, conventions)
    else:
        stream = skipped.check(read_files(files, conventions, skipped.add))
    return chain(list(islice(stream, 1)), stream)
