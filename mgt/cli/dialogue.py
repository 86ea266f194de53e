"""`mgt extract`, `mgt evaluate` and `mgt train`."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mgt.cli.options import (
    AsJson,
    Assignments,
    Device,
    Encoding,
    Out,
    Overwrite,
    Resume,
    SpeakerMap,
    importing_torch,
    speaker_mapping,
)
from mgt.cli.tables import print_json, print_scores
from mgt.dialogue.readers.dialogues import read_dialogues
from mgt.io.files import require
from mgt.io.writing import results_to
from mgt.records import Dialogue

Model = Annotated[
    Path | None, Option(metavar="DIR", help="A trained model. The shipped one if not given.")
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
        Argument(metavar="FILE...", help="Transcripts, JSON Lines, JSON, CSV, folders or zips."),
    ],
    model: Model = None,
    format: Annotated[
        Format | None, Option(help="If not given, the suffix of -o decides, or else a table.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE")] = None,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
    beam: Beam = None,
    device: Device = None,
) -> None:
    """Find the medical terms of each dialogue, with their status and evidence."""
    dialogues = _read(files, encoding, speaker)
    suffix = output.suffix.lower().lstrip(".") if output else ""
    format = format or Format.__members__.get(suffix, Format.table)
    # Excel takes a CSV file for UTF-8 only if it has a BOM.
    with results_to(output, files, "utf-8-sig" if format == Format.csv else "utf-8") as stream:
        with importing_torch():
            from mgt.dialogue.prediction.extractor import Extractor
            from mgt.dialogue.writers import WRITERS
            from mgt.io.progress import counted

        extractor = Extractor.load(model, device, beam)
        results = counted(extractor.results(dialogues, format == Format.html), "dialogues", stream)
        WRITERS[format](results, stream)


def evaluate(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled dialogues.")],
    model: Model = None,
    as_json: AsJson = False,
    by: Annotated[list[Field] | None, Option(help="Break the score down. Repeatable.")] = None,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
    beam: Beam = None,
    device: Device = None,
) -> None:
    """Score a model on labelled dialogues, by window and by dialogue."""
    dialogues = _read(data, encoding, speaker)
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
        Path | None,
        Option(metavar="DIR", help="Fine-tune this model; `default` is the shipped one."),
    ] = None,
    unlabelled: Annotated[list[Path] | None, Option(help="More dialogues to pre-train on.")] = None,
    lexicon: Annotated[list[Path] | None, Option(help="Terms to keep whole, one a line.")] = None,
    aliases: Annotated[Path | None, Option(help="JSON: each term's other names.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
    speaker: SpeakerMap = None,
) -> None:
    """Train a model on labelled dialogues."""
    from mgt.dialogue.readers.chunyu import read_aliases
    from mgt.text.lexicon import read_lexicon
    from mgt.training.settings import parse_assignments

    values = parse_assignments(assignments or ())
    training, held_out, texts = (
        list(_read(paths, encoding, speaker)) for paths in (data, dev, unlabelled or ())
    )
    terms = [term for path in lexicon or () for term in read_lexicon(path, encoding)]
    names = read_aliases(aliases, encoding) if aliases else None

    with importing_torch():
        from mgt.dialogue.model.mgt import MGT
        from mgt.dialogue.prediction.extractor import find_model
        from mgt.dialogue.training.train import choose_settings, train_dialogue_model

    start = MGT.load(find_model(init)) if init else None
    settings = choose_settings(training, recipe, values, start)
    train_dialogue_model(
        training, held_out, out, settings, start, texts, terms, names, resume, overwrite, device
    )


def _read(paths: Sequence[Path], encoding: str, speakers: list[str] | None) -> Iterator[Dialogue]:
    """The first dialogue is read at once, so most bad input fails before a model loads."""
    mapping = speaker_mapping(speakers)
    for path in paths:
        require(path)
    stream = (dialogue for path in paths for dialogue in read_dialogues(path, encoding, mapping))
    return chain(list(islice(stream, 1)), stream)
