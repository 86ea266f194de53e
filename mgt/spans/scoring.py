"""CANTEMIST's scores: micro averages over exact spans, each counted once."""

from collections.abc import Mapping, Sequence

from mgt.records import Mention
from mgt.scores import Scores, from_counts

METASTASIS = "8000/6"

Corpus = Mapping[str, Sequence[Mention]]
CodesBySpan = dict[tuple[str, str, int, int], set[str | None]]


def score_mentions(gold: Corpus, predicted: Corpus) -> dict[str, Scores]:
    """Recognition and normalisation, with and without metastasis, on the reports of `gold`."""
    truth = _codes_by_span(gold)
    guess = _codes_by_span({name: predicted.get(name, ()) for name in gold})
    scores = _score(truth, guess, "")
    # A prediction without a code is a metastasis if the gold mention at its span is one.
    metastases = {span for span, codes in truth.items() if codes == {METASTASIS}}
    guess = {
        span: codes
        for span, codes in guess.items()
        if codes != {METASTASIS} and not (codes == {None} and span in metastases)
    }
    truth = {span: codes for span, codes in truth.items() if span not in metastases}
    return scores | _score(truth, guess, "_no_metastasis")


def _codes_by_span(corpus: Corpus) -> CodesBySpan:
    spans: CodesBySpan = {}
    for name, mentions in corpus.items():
        for mention in mentions:
            spans.setdefault((name, mention.type, mention.start, mention.end), set()).add(
                mention.code
            )
    return spans


def _score(truth: CodesBySpan, guess: CodesBySpan, suffix: str) -> dict[str, Scores]:
    found = truth.keys() & guess.keys()
    coded = sum(bool(truth[span] & guess[span]) for span in found)
    return {
        f"ner{suffix}": from_counts(len(found), len(guess), len(truth)),
        f"norm{suffix}": from_counts(coded, len(guess), len(truth)),
    }
