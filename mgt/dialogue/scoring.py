"""Scores of term and status, and the fold that gives a term its final status."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import fmean

from mgt.records import Label, is_doctors
from mgt.scores import Scores, from_counts

Pair = tuple[Collection[Label], Collection[Label]]  # gold, predicted


def fold(windows: Iterable[Iterable[Label]]) -> list[Label]:
    """MIE's rule. A later status from one side replaces the earlier, the patient's and the doctor's
    sides coexist, and uncertain yields to any other. Terms stay in order of first mention."""
    sides: dict[str, dict[bool, str]] = {}
    for labels in windows:
        for term, status in labels:
            known = sides.setdefault(term, {})
            if status != "uncertain":
                known[is_doctors(status)] = status
    return [
        Label(term, status)
        for term, known in sides.items()
        for status in known.values() or ["uncertain"]
    ]


def mean_scores(pairs: Sequence[Pair]) -> dict[str, Scores]:
    """Each pair is scored as two sets, and the scores are averaged. "term" ignores the status."""

    def mean(view: Callable[[Label], object]) -> Scores:
        sets = [(set(map(view, gold)), set(map(view, found))) for gold, found in pairs]
        each = [from_counts(len(gold & found), len(found), len(gold)) for gold, found in sets]
        return Scores(
            precision=fmean(scores["precision"] for scores in each),
            recall=fmean(scores["recall"] for scores in each),
            f1=fmean(scores["f1"] for scores in each),
        )

    return {"term": mean(lambda label: label.term), "full": mean(lambda label: label)}


def breakdown(pairs: Sequence[Pair], field: str) -> dict[str, dict[str, object]]:
    """Micro-averaged Full scores for each "term" or each "status", the most frequent first."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for gold, found in pairs:
        groups = {"gold": set(gold), "found": set(found), "hits": set(gold) & set(found)}
        for group, labels in groups.items():
            for label in labels:
                counts[getattr(label, field)][group] += 1
    return {
        name: {
            **from_counts(count["hits"], count["found"], count["gold"]),
            "support": count["gold"],
        }
        for name, count in sorted(counts.items(), key=lambda item: (-item[1]["gold"], item[0]))
    }
