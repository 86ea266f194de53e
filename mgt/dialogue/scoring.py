"""Scores of term and status, and the fold that gives a term its final status."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mgt.dialogue.statuses import with_standard_statuses
from mgt.dialogue.windows import LabelledTurns, window_of
from mgt.errors import InputError
from mgt.records import Dialogue, Label, is_doctors
from mgt.scores import Scores, from_counts

Pair = tuple[Collection[Label], Collection[Label]]  # gold, predicted


class Comparison(NamedTuple):
    windows: list[Pair]
    dialogue: Pair


def is_labelled(dialogue: Dialogue) -> bool:
    return dialogue.has_spans or dialogue.windows is not None or dialogue.labels is not None


def scorable(dialogue: Dialogue) -> Dialogue:
    if not is_labelled(dialogue):
        raise InputError(f"dialogue {dialogue.id} has no labels to score against")
    return with_standard_statuses(dialogue)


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


def final_labels(dialogue: Dialogue, windows: Sequence[LabelledTurns]) -> list[Label]:
    """`windows` are the dialogue's labelled ones."""
    if dialogue.labels is not None:
        return fold([dialogue.labels])
    whole = window_of(dialogue.messages, 0, len(dialogue.messages))
    return fold([window.labels for window in windows] or [whole.labels])


def summarise(comparisons: Sequence[Comparison], by: Sequence[str] = ()) -> dict[str, Any]:
    """Scores by window, or by dialogue if there are no windows; and by dialogue in "dialogue"."""
    if not comparisons:
        raise InputError("there is no dialogue to score")
    windows = [pair for comparison in comparisons for pair in comparison.windows]
    dialogues = [comparison.dialogue for comparison in comparisons]
    return {
        "windows": len(windows),
        **mean_scores(windows or dialogues),
        "dialogue": {"dialogues": len(dialogues), **mean_scores(dialogues)},
        **{f"by_{field}": breakdown(windows or dialogues, field) for field in by},
    }


def dev_scores(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """The first chooses a run's best epoch."""
    scores = summarise(comparisons)
    return {f"{name} F1": scores[name]["f1"] for name in ("full", "term")}
