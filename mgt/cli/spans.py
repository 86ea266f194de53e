"""`mgt spans train`, `predict` and `score`."""

import logging
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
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
from mgt.spans.scoring import score_by_type, score_mentions

log = logging.getLogger(__name__)

app = Typer(help="Find and code the mentions of entities in text.", no_args_is_help=True)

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
    bio = "bio"
    bmes = "bmes"
    bioes = "bioes"
    doccano = "doccano"
    cmeee = "cmeee"
    cmeee_v1 = "cmeee-v1"


BY_SUFFIX = {**Format.__members__, "conll": Format.bio, "json": Format.cmeee}


class Precision(StrEnum):
    auto = "auto"
    bf16 = "bf16"
    fp32 = "fp32"


@app.command()
def train(
    data: Annotated[
        list[Path],
        Argument(metavar="TRAIN...", help="Brat folders or archives, CoNLL files or JSON."),
    ],
    out: Out,
    dev: Annotated[
        list[Path] | None, Option(help="Labelled reports that choose the epoch and the threshold.")
    ] = None,
    encoder: Annotated[
        str | None, Option(help="A Hugging Face name or folder. By default a multilingual one.")
    ] = None,
    codes: Annotated[
        Path | None, Option(help="The valid codes, one a line, with any names.")
    ] = None,
    lexicon: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|jieba|mentions",
            help="Words for the lattice, each with any tag or code beside it. Repeatable.",
        ),
    ] = None,
    unlabelled: Annotated[list[Path] | None, Option(help="More reports to pre-train on.")] = None,
    recipe: Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")] = None,
    assignments: Assignments = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Train a model on labelled reports."""
    from mgt.spans import corpora
    from mgt.spans.dictionary import MENTIONS, read_words
    from mgt.spans.settings import SpanSettings, choose_settings
    from mgt.training.settings import parse_assignments, read_recipe, validate

    values = (read_recipe(recipe) if recipe else {}) | parse_assignments(assignments or ())
    values |= {"encoder": encoder} if encoder else {}
    validate(SpanSettings, values)  # before a large corpus is read
    training, held_out = (
        [report for path in paths for report in corpora.read_labelled(path, encoding)]
        for paths in (data, dev or ())
    )
    if dev and not held_out:
        raise InputError("there is no usable dev report")
    texts = [report for path in unlabelled or () for report in corpora.read_texts(path, encoding)]
    valid = brat.read_codes(codes, encoding) if codes else {}
    known = {*valid, *(m.code for report in training for m in report.mentions if m.code)}
    words = read_words([name for name in lexicon or () if name != MENTIONS], known, encoding)
    settings = choose_settings(training, values, valid)

    with importing_torch():
        from mgt.spans.train import SpanCorpus, train_span_model

    corpus = SpanCorpus(training, held_out, texts, valid, words, MENTIONS in (lexicon or ()))
    train_span_model(corpus, out, settings, resume, overwrite, device)


@app.command()
def predict(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Text, CoNLL or JSON files, folders or archives."),
    ],
    model: Annotated[
        list[str],
        Option(metavar="DIR|NAME", help="A model's folder or Hub name. Repeated, the models vote."),
    ],
    format: Annotated[
        Format | None,
        Option(help="If not given: by the suffix of -o, brat for a folder, JSON Lines without -o."),
    ] = None,
    output: Annotated[Path | None, Option("--output", "--out", "-o", metavar="PATH")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace earlier predictions in a folder, or any file.")
    ] = False,
    lexicon: Annotated[
        list[Path] | None, Option(help="More words, for a model that was trained with a lexicon.")
    ] = None,
    resume: ResumeOutput = False,
    skip_bad: SkipBad = False,
    encoding: Encoding = "utf-8",
    precision: Precision = Precision.auto,
    device: Device = None,
) -> None:
    """Find the mentions of each report, and give each a type and any code."""
    from mgt.io.progress import counted
    from mgt.spans import corpora
    from mgt.spans.writers import forms

    inputs, skipped = corpora.text_files(files, encoding), Skipped()
    sources = [*(file.source for file in inputs), *(lexicon or ())]
    if format is None:
        suffix = output.suffix.lower().lstrip(".") if output else "jsonl"
        format = BY_SUFFIX.get(suffix, Format.brat)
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

        folders = [folder_of(name) for name in model]
        # This imports the encoder's code.
        tagger = SpanTagger.load(folders, device, precision.value, lexicon or (), encoding)

    def work(remaining: Iterable[Report]) -> Iterator[Report]:
        show = output is not None or not sys.stdout.isatty()
        return counted(tagger.tag_reports(remaining), "reports", show)

    reports = skipped.check(_reports(inputs, skipped if skip_bad else None))
    words = [own.dictionary.describe() for own in tagger.models if lexicon and own.dictionary]
    models = " ".join(map(identity_of, folders))
    identity = f"{models} {format} {precision} {zlib.crc32(ascii(words).encode())}"
    if isinstance(destination, PredictionFolder):
        destination.write(reports, work, identity, skipped)
    else:
        destination.write(reports, work, forms()[format], identity, skipped)


@app.command()
def score(
    gold: Annotated[Path, Argument(metavar="GOLD")],
    predicted: Annotated[Path, Argument(metavar="PREDICTED")],
    as_json: AsJson = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Score predicted mentions, in all and by type."""
    from mgt.spans.corpora import read_pair

    truth, guess = read_pair(gold, predicted, encoding)
    if missing := truth.keys() - guess.keys():
        log.warning(
            "%d gold reports have no predictions; their mentions count as missed", len(missing)
        )
    if extra := guess.keys() - truth.keys():
        log.warning("%d predicted reports have no gold and are not scored", len(extra))
    scores, by_type = score_mentions(truth, guess), score_by_type(truth, guess)
    if as_json:
        print_json({**scores, "by_type": by_type})
        return
    print_scores(f"{len(truth):,} reports", {SCORE_TITLES[key]: x for key, x in scores.items()})
    for task in ("ner", "norm") if len(by_type) > 1 else ():
        if rows := {kind: own[task] for kind, own in by_type.items() if task in own}:
            print_scores(f"{SCORE_TITLES[task]}, by type", rows)


def _reports(files: Sequence[File], skipped: Skipped | None) -> Iterator[Report]:
    from mgt.spans.corpora import texts_of

    for file in files:
        try:
            yield from texts_of(file)
        except InputError as error:
            if skipped is None:
                raise
            skipped.add(error)
