"""`mgt spans train`, `predict` and `score`."""

import logging
from collections.abc import Iterator, Sequence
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
    importing_torch,
)
from mgt.cli.tables import print_json, print_scores
from mgt.errors import InputError
from mgt.io.files import require
from mgt.io.writing import results_to
from mgt.records import Report
from mgt.spans import brat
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
    model: Annotated[Path, Option(metavar="DIR", help="A model from `mgt spans train`.")],
    format: Annotated[
        Format | None,
        Option(help="If not given: by the suffix of -o, brat for a folder, JSON Lines without -o."),
    ] = None,
    output: Annotated[Path | None, Option("--output", "--out", "-o", metavar="PATH")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace .ann files in -o.")] = False,
    encoding: Encoding = "utf-8",
    precision: Precision = Precision.auto,
    device: Device = None,
) -> None:
    """Find the mentions of each report, and give each a code."""
    for path in files:
        require(path)
    if format is None:
        suffix = output.suffix.lower().lstrip(".") if output else "jsonl"
        format = Format.__members__.get(suffix, Format.brat)
    if format == Format.brat:
        if output is None:
            raise InputError("--format brat writes a folder: name it with -o")
        if not overwrite and any(output.glob("*.ann")):
            raise InputError(
                f"{output} holds .ann files: choose another folder, or add --overwrite"
            )

    with importing_torch():
        from mgt.io.progress import counted
        from mgt.spans import writers
        from mgt.spans.tagger import SpanTagger

        tagger = SpanTagger.load(model, device, precision.value)  # which imports the encoder's code
    reports = tagger.tag_reports(_texts(files, encoding))
    if output and format == Format.brat:
        for report in counted(reports, "reports"):
            brat.write(report, output, encoding)
    else:
        with results_to(output, files) as stream:
            write = writers.write_page if format == Format.html else writers.write_jsonl
            write(counted(reports, "reports", stream), stream)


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


def _texts(paths: Sequence[Path], encoding: str) -> Iterator[Report]:
    seen: dict[str, Path] = {}
    for path in paths:
        for report in brat.read_texts(path, encoding):
            if report.id in seen:
                raise InputError(
                    f"{path} and {seen[report.id]} both have a report named {report.id}"
                )
            seen[report.id] = path
            yield report
