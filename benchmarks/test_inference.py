"""Extraction and span prediction through their Python calls."""

from itertools import islice
from pathlib import Path

import pytest

import mgt
from benchmarks import workloads
from benchmarks.measuring import ON_GPU
from lattice_attn import LatticeAttention
from mgt.corpora import brat
from mgt.inference.reading import Reader
from mgt.text.passages import SENTENCE_END


@pytest.mark.parametrize("contender", ["ours", "plain"])
@pytest.mark.parametrize("count", [1, 8])
def test_extract(count, contender, corpus, measure):
    """The plain way is the same weights with the reference attention and uncached decoding."""
    dialogues, extractor = workloads.consultations(count, corpus), mgt.Extractor.load()

    def labels():
        return [[(f.term, f.status) for f in found] for found in extractor.extract_many(dialogues)]

    if contender == "plain":
        expected = labels()
        extractor.reader = Reader(extractor.model, cached=False)
        extractor.reader.batch_tokens = 8192 if ON_GPU else 256  # R then stays small
        for module in extractor.model.modules():
            if isinstance(module, LatticeAttention):
                module.backend = "reference"
        assert labels() == expected
    measure(f"extract, for each of {count} dialogues", contender, labels, count, memory=False)


@pytest.mark.parametrize("contender", ["ours", "plain"])
def test_spans_predict(contender, request, measure):
    """The plain way is one sentence at a time."""
    folder, source = map(request.config.getoption, ("--span-model", "--reports"))
    if not (folder and source):
        pytest.skip("needs --span-model and --reports")
    tagger, reports = mgt.SpanTagger.load(folder), list(islice(brat.read_texts(Path(source)), 8))
    sentences = [s for report in reports for s in SENTENCE_END.split(report.text) if s.strip()]
    ways = {
        "ours": lambda: list(tagger.tag_reports(reports)),
        "plain": lambda: [tagger.predict(sentence) for sentence in sentences],
    }
    workload = f"spans predict, for each of {len(reports)} reports"
    measure(workload, contender, ways[contender], len(reports), memory=False)
