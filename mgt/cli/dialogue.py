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
    from mgt.dialogue.prediction.extractor import Result

BINARY_SUFFIXES = (".xlsx", ".xls", ".docx", ".parquet")

Model = Annotated[
    str | None,
    Option(metavar="DIR|NAME", help="A model's folder or Hub name. The shipped one if not given."),
]
Beam = Annotated[int | None, Option(min=1, help="The beam width. The model's own if not given.")]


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
    destination = Destination(output, [file.source for file in inputs], overwrite, resume)
    destination.check(known.values())
    conventions = _conventions(speaker, column, separator)
    dialogues = _read(inputs, conventions, skipped if skip_bad else None)
    with importing_torch():
        from mgt.dialogue.prediction.extractor import Extractor, find_model
        from mgt.io.model_folder import identity_of

    folder = find_model(model)
    extractor = Extractor.load(folder, device, beam)

    def work(remaining: Iterable[Dialogue]) -> Iterator["Result"]:
        results = extractor.results(remaining, with_focus=format == Format.html)
        return counted(results, "dialogues", show=not at_terminal)

    identity = f"{identity_of(folder)} {format} {extractor.reader.beam}"
    destination.write(dialogues, work, known[format], identity, skipped)


def evaluate(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled dialogues.")],
    model: Model = None,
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
    with importing_torch():
        from mgt.dialogue.prediction.extractor import Extractor
        from mgt.io.progress import counted

    fields = [field.value for field in by or ()]
    scores = Extractor.load(model, device, beam).evaluate(counted(dialogues, "dialogues"), fields)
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
        str | None, Option(metavar="NAME|FILE.toml", help="default, paper, or a file of settings.")
    ] = None,
    assignments: Assignments = None,
    init: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="Fine-tune this model; `default` is the shipped one."),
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

    values = parse_assignments(assignments or ())
    conventions = _conventions(speaker, column, separator)
    training, held_out, texts = (
        [
            d
            for path in paths
            for d in read_as_written(dialogue_files([path], encoding), conventions)
        ]
        for paths in (data, dev, unlabelled or ())
    )
    terms = [term for path in lexicon or () for term in read_lexicon(path, encoding)]
    names = read_aliases(aliases, encoding) if aliases else None

    with importing_torch():
        from mgt.dialogue.model.mgt import MGT
        from mgt.dialogue.prediction.extractor import find_model
        from mgt.dialogue.training.train import choose_settings, train_dialogue_model

    start = None
    if init:
        refuse_input(out, [folder := find_model(init)])
        start = MGT.load(folder)
    settings = choose_settings(training, recipe, values, start)
    train_dialogue_model(
        training, held_out, out, settings, start, texts, terms, names, resume, overwrite, device
    )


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
