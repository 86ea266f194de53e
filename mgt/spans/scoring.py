"""Micro averages over exact spans, each counted once."""

from collections.abc import Mapping, Sequence

from mgt.records import Mention
from mgt.scores import Scores, from_counts

TUMOUR, METASTASIS = "MORFOLOGIA_NEOPLASIA", "8000/6"  # CANTEMIST's one type, and commonest code

Corpus = Mapping[str, Sequence[Mention]]
CodesBySpan = dict[tuple[object, ...], set[str]]


def score_mentions(gold: Corpus, predicted: Corpus) -> dict[str, Scores]:
    """On the reports of `gold`. It has normalisation if they have codes, and so for metastasis."""
    truth, guess = _paired(gold, predicted)
    has_codes = any(truth.values())
    scores = _score(truth, guess, "", has_codes)
    # A prediction without a code is a metastasis if the gold mention at its span is one.
    if metastases := {span for span, codes in truth.items() if codes == {METASTASIS}}:
        guess = {
            span: codes
            for span, codes in guess.items()
            if codes != {METASTASIS} and (codes or span not in metastases)
        }
        truth = {span: codes for span, codes in truth.items() if span not in metastases}
        scores |= _score(truth, guess, "_no_metastasis", has_codes)
    return scores


def score_by_type(gold: Corpus, predicted: Corpus) -> dict[str, dict[str, Scores]]:
    truth, guess = _paired(gold, predicted)
    scores = {}
    for kind in sorted({str(span[0]) for span in (*truth, *guess)}):
        own = [{span: x for span, x in side.items() if span[0] == kind} for side in (truth, guess)]
        scores[kind] = _score(own[0], own[1], "", any(own[0].values()))
    return scores


def _paired(gold: Corpus, predicted: Corpus) -> tuple[CodesBySpan, CodesBySpan]:
    truth = _codes_by_span(gold)
    guess = _codes_by_span({name: predicted.get(name, ()) for name in gold})
    if {span[0] for span in truth} == {TUMOUR}:  # whose official scorer reads no other type
        guess = {span: codes for span, codes in guess.items() if span[0] == TUMOUR}
    return truth, guess


def _codes_by_span(corpus: Corpus) -> CodesBySpan:
    spans: CodesBySpan = {}
    for name, mentions in corpus.items():
        for m in mentions:
            codes = spans.setdefault((m.type, name, m.start, m.end, m.gaps), set())
            codes.update([m.code] if m.code else [])
    return spans


def _score(
    truth: CodesBySpan, guess: CodesBySpan, suffix: str, has_codes: bool
) -> dict[str, Scores]:
    found = truth.keys() & guess.keys()
    scores = {f"ner{suffix}": from_counts(len(found), len(guess), len(truth))}
    if has_codes:
        # A mention with no code takes no part, and nor does a code where the gold gives none.
        given = sum(bool(codes and truth.get(span, True)) for span, codes in guess.items())
        right = sum(bool(truth[span] & guess[span]) for span in found)
        scores[f"norm{suffix}"] = from_counts(right, given, sum(map(bool, truth.values())))
    return scores
