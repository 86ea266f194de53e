"""Which of the training mentions' text a model folder may hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from mgt.records import Mention, Report


def widespread(
    reports: Sequence[Report], texts_of: Callable[[Mention], Iterable[str]], min_reports: int
) -> set[str]:
    """The texts that this many different reports have. A rarer one may be one patient's own."""
    seen: Counter[str] = Counter()
    for mentions in {report.text: report.mentions for report in reports}.values():
        seen.update({text for mention in mentions for text in texts_of(mention)})
    return {text for text, count in seen.items() if count >= min_reports}
