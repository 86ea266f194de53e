"""Extraction and span prediction through their Python calls."""

from itertools import islice
from pathlib import Path

import pytest

import mgt
from benchmarks import workloads
from benchmarks.measuring import REHEARSAL
from lattice_attn import LatticeAttention
from mgt.spans import corpora
from mgt.spans.passages import SENTENCE_END


@pytest.mark.parametrize("count", [1, *[8] * (not REHEARSAL)])
def test_extract(count, corpus, measure):
    """The plain way is the reference attention, on one dialogue at a time."""
    dialogues = workloads.consultations(count, corpus)
    ours, plain = mgt.Extractor.load(), mgt.Extractor.load()
    for module in plain.model.modules():
        if isinstance(module, LatticeAttention):
            module.backend = "reference"

    works = {
        "ours": lambda: list(ours.extract_many(dialogues)),
        "plain": lambda: list(map(plain.extract, dialogues)),
    }
    found = [[[(f.term, f.status) for f in own] for own in work()] for work in works.values()]
    assert found[0] == found[1]
    measure(f"extract, for each of {count} dialogues", works, count, memory=False)


def test_spans_predict(span_inputs, measure):
    """The plain way is one sentence at a time."""
    folder, source = span_inputs
    tagger, reports = mgt.SpanTagger.load(folder), list(islice(corpora.read_texts(Path(source)), 8))
    sentences = [s for report in reports for s in SENTENCE_END.split(report.text) if s.strip()]
    works = {
        "ours": lambda: list(tagger.tag_reports(reports)),
        "plain": lambda: [tagger.predict(sentence) for sentence in sentences],
    }
    measure(f"spans predict, for each of {len(reports)} reports", works, len(reports), memory=False)


def test_spans_lexicon(span_inputs, request, measure):
    """`one type` is the model with no lexicon, with all but one of its types cut off."""
    if not (plain := request.config.getoption("--plain-model")):
        pytest.skip("needs --plain-model")
    folders = {"ours": span_inputs[0], "no lexicon": plain, "one type": plain}
    taggers = {name: mgt.SpanTagger.load(folder) for name, folder in folders.items()}
    typing = taggers["one type"].models[0].heads.parts[-1]
    typing.weight.data, typing.bias.data = typing.weight[:1], typing.bias[:1]
    reports = list(islice(corpora.read_texts(span_inputs[1]), 100))
    works = {name: lambda x=x: list(x.tag_reports(reports)) for name, x in taggers.items()}
    title = f"spans predict with a lexicon and {len(taggers['ours'].models[0].scheme.types)} types"
    measure(f"{title}, for each of {len(reports)} texts", works, len(reports), False, list(works))
