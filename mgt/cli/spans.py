"""`mgt spans train`, `predict` and `score`."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from mgt.cli.options import (
    AsJson,
    Assignments,
    Device,
    Encoding,
    Out,
    Overwrite,
    Resume,
    ResumeOutput,
    SkipBad,
    Skipped,
    importing_torch,
)
from mgt.cli.tables import print_json, print_scores
from mgt.errors import InputError
from mgt.io.files import File
from mgt.io.results import Destination
from mgt.records import Report
from mgt.spans import brat
from mgt.spans.predictions import PredictionFolder
from mgt.spans.scoring import score_mentions

log = logging.getLogger(__name__)

app = Typer(help="Find and code the mentions in clinical reports.", no_args_is_help=True)

SCORE_TITLES = {
    "ner": "Recognition",
    "norm": "Normalisation",
    "ner_no_metastasis": "Recognition without metastasis",
    "norm_no_metastasis": "Normalisation without metastasis",
}


class Format(StrEnum):
    jsonl = "jsonl"
    brat = "brat"
    html = "html"


class Precision(StrEnum):
    auto = "auto"
    bf16 = "bf16"
    fp32 = "fp32"


@app.command()
def train(
    data: Annotated[list[Path], Argument(metavar="TRAIN...", help="Brat folders or archives.")],
    dev: Annotated[list[Path], Option(help="Brat reports that choose the best epoch.")],
    out: Out,
    encoder: Annotated[
        str | None, Option(help="A Hugging Face name or folder. Multilingual BERT if not given.")
    ] = None,
    codes: Annotated[
        Path | None, Option(help="The valid codes, one a line, with any names.")
    ] = None,
    unlabelled: Annotated[list[Path] | None, Option(help="More reports to pre-train on.")] = None,
    recipe: Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")] = None,
    assignments: Assignments = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Train a model on brat reports."""
    from mgt.spans.settings import SpanSettings
    from mgt.training.settings import parse_assignments, read_recipe, validate

    values = (read_recipe(recipe) if recipe else {}) | parse_assignments(assignments or ())
    settings = validate(SpanSettings, values | ({"encoder": encoder} if encoder else {}))
    training, held_out = (
        [report for path in paths for report in brat.read_labelled(path, encoding)]
        for paths in (data, dev)
    )
    texts = [report for path in unlabelled or () for report in brat.read_texts(path, encoding)]
    valid = brat.read_codes(codes, encoding) if codes else None

    with importing_torch():
        from mgt.spans.train import train_span_model

    train_span_model(training, held_out, out, settings, valid, texts, resume, overwrite, device)


@app.command()
def predict(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Text files, folders or archives.")
    ],
    model: Annotated[str, Option(metavar="DIR|NAME", help="A model's folder or Hub name.")],
    format: Annotated[
        Format | None,
        Option(help="If not given: by the suffix of -o, brat for a folder, JSON Lines without -o."),
    ] = None,
    output: Annotated[Path | None, Option("--output", "--out", "-o", metavar="PATH")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace earlier predictions in a folder, or any file.")
    ] = False,
    resume: ResumeOutput = False,
    skip_bad: SkipBad = False,
    encoding: Encoding = "utf-8",
    precision: Precision = Precision.auto,
    device: Device = None,
) -> None:
    """Find the mentions of each report, and give each a code."""
    from mgt.io.progress import counted
    from mgt.spans.writers import forms

    inputs, skipped = brat.text_files(files, encoding), Skipped()
    sources = [file.source for file in inputs.values()]
    if format is None:
        suffix = output.suffix.lower().lstrip(".") if output else "jsonl"
        format = Format.__members__.get(suffix, Format.brat)
    destination: Destination | PredictionFolder
    if format != Format.brat:
        destination = Destination(output, sources, overwrite, resume)
        destination.check(forms().values())
    elif output is None:
        raise InputError("--format brat writes a folder: name it with -o")
    else:
        destination = PredictionFolder(output, encoding, overwrite, resume)
        destination.check()

    with importing_torch():
        from mgt.io.hub import folder_of
        from mgt.io.model_folder import identity_of
        from mgt.spans.tagger import SpanTagger

        folder = folder_of(model)
        tagger = SpanTagger.load(folder, device, precision.value)  # this imports the encoder's code

    def work(remaining: Iterable[Report]) -> Iterator[Report]:
        show = output is not None or not sys.stdout.isatty()
        return counted(tagger.tag_reports(remaining), "reports", show)

    reports = skipped.check(_reports(inputs, skipped if skip_bad else None))
    identity = f"{identity_of(folder)} {format} {precision}"
    if isinstance(destination, PredictionFolder):
        destination.write(reports, work, identity, skipped)
    else:
        destination.write(reports, work, forms()[format], identity, skipped)


@app.command()
def score(
    gold: Annotated[Path, Argument(metavar="GOLD_DIR")],
    predicted: Annotated[Path, Argument(metavar="PREDICTED_DIR")],
    as_json: AsJson = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Score predicted .ann files as CANTEMIST's official scorer does."""
    truth, guess = (brat.read_annotations(path, encoding) for path in (gold, predicted))
    if not truth.keys() & guess.keys():
        raise InputError(f"no .ann file in {predicted} has the name of one in {gold}")
    if missing := truth.keys() - guess.keys():
        log.warning(
            "%d gold reports have no predictions; their mentions count as missed", len(missing)
        )
    if extra := guess.keys() - truth.keys():
        log.warning("%d predicted reports have no gold and are not scored", len(extra))
    scores = score_mentions(truth, guess)
    if as_json:
        print_json(scores)
    else:
        print_scores(
            f"{len(truth):,} reports", {SCORE_TITLES[key]: row for key, row in scores.items()}
        )


def _reports(files: Mapping[str, File], skipped: Skipped | None) -> Iterator[Report]:
    for name, file in files.items():
        try:
            yield Report(name, file.exact_text())
        except InputError as error:
            if skipped is None:
                raise
            skipped.add(error)
