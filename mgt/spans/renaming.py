"""Training sentences in which a mention gives way to the name of another code.

A corpus shows few of a terminology's names, and the model would miss the rest or cut them short.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from mgt.nn.linking import plain_name
from mgt.records import Mention, Report
from mgt.spans.codebook import UNSPECIFIED
from mgt.spans.passages import SENTENCE_END

QUALIFIED = re.compile(r"[,;:(\[]|\s-")  # as in "Sarcoma - grade II", which a report would reword


def renamed(reports: Sequence[Report], names: Mapping[str, Sequence[str]]) -> list[Report]:
    """One for each mention that is itself a name, since any name fits the sentence there."""
    if not (codes := _codes_by_name(names)):
        return []
    if len({m.type for report in reports for m in report.mentions if m.code}) != 1:
        return []  # nothing says which type a name has
    known = {plain_name(name) for name in codes}
    places = (
        (sentence, mention)
        for report in reports
        for sentence in _sentences(report)
        for mention in sentence.mentions
        if mention.code and plain_name(mention.text) in known and _is_alone(mention, sentence)
    )
    order = np.random.default_rng(0).permutation(list(codes)).tolist()
    return [_with_name(*place, name, codes[name]) for place, name in zip(places, cycle(order))]


def _codes_by_name(names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Each code's first name, if a report could have it as it stands."""
    firsts = {UNSPECIFIED.sub("", own[0]).strip(): code for code, own in names.items() if own}
    return {name: code for name, code in firsts.items() if name and not QUALIFIED.search(name)}


def _sentences(report: Report) -> Iterator[Report]:
    start = 0
    for end in [*(match.end() for match in SENTENCE_END.finditer(report.text)), len(report.text)]:
        if not any(m.start < end < m.end for m in report.mentions):
            inside = [_moved(m, -start) for m in report.mentions if start <= m.start < end]
            yield Report(report.id, report.text[start:end], tuple(inside))
            start = end


def _is_alone(mention: Mention, sentence: Report) -> bool:
    return sum(m.start < mention.end and mention.start < m.end for m in sentence.mentions) == 1


def _with_name(sentence: Report, old: Mention, name: str, code: str) -> Report:
    if old.text[0].islower() and name[1:2].islower():
        name = name[0].lower() + name[1:]
    new = replace(old, end=old.start + len(name), text=name, code=code)
    mentions = (
        new if m is old else _moved(m, (new.end - old.end) * (m.start > old.start))
        for m in sentence.mentions
    )
    text = sentence.text[: old.start] + name + sentence.text[old.end :]
    return Report(sentence.id, text, tuple(mentions))


def _moved(mention: Mention, by: int) -> Mention:
    return replace(mention, start=mention.start + by, end=mention.end + by)
