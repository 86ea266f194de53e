"""Extraction and span prediction through their Python calls."""

from functools import partial
from itertools import islice
from pathlib import Path

import pytest

import mgt
from benchmarks import workloads
from benchmarks.measuring import ON_GPU, REHEARSAL
from benchmarks.plain_reading import PlainReader
from lattice_attn import LatticeAttention
from mgt.spans import brat
from mgt.spans.passages import SENTENCE_END


class SmallBatches(PlainReader):
    batch_tokens = 8192 if ON_GPU else 256  # R then stays small


@pytest.mark.parametrize("count", [1, *[8] * (not REHEARSAL)])
def test_extract(count, corpus, measure):
    """The plain way is the reference attention, with nothing shared or cached."""
    dialogues = workloads.consultations(count, corpus)
    ours, plain = mgt.Extractor.load(), mgt.Extractor.load()
    plain.reader = SmallBatches(plain.model)
    for module in plain.model.modules():
        if isinstance(module, LatticeAttention):
            module.backend = "reference"

    def labels(extractor):
        return [[(f.term, f.status) for f in found] for found in extractor.extract_many(dialogues)]

    assert labels(ours) == labels(plain)
    works = {"ours": partial(labels, ours), "plain": partial(labels, plain)}
    measure(f"extract, for each of {count} dialogues", works, count, memory=False)


def test_spans_predict(span_inputs, measure):
    """The plain way is one sentence at a time."""
    folder, source = span_inputs
    tagger, reports = mgt.SpanTagger.load(folder), list(islice(brat.read_texts(Path(source)), 8))
    sentences = [s for report in reports for s in SENTENCE_END.split(report.text) if s.strip()]
    works = {
        "ours": lambda: list(tagger.tag_reports(reports)),
        "plain": lambda: [tagger.predict(sentence) for sentence in sentences],
    }
    measure(f"spans predict, for each of {len(reports)} reports", works, len(reports), memory=False)
