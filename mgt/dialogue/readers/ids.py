"""Ids that tell every dialogue of a run from every other."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from mgt.records import Dialogue

log = logging.getLogger(__name__)

RENAMINGS_SHOWN = 20


def distinct_names(paths: Sequence[PurePath]) -> list[str]:
    """Each file's stem, with as much of its path as it takes to differ from the others."""
    choices = [
        [
            *(
                "/".join((*p.parent.parts[first:], p.stem))
                for first in range(len(p.parts) - 1, -1, -1)
            ),
            p.as_posix(),
        ]
        for p in paths
    ]
    uses = Counter(name for names in choices for name in set(names))
    with_suffix = Counter(path.name for path in paths)
    return [
        next(
            (n for n in names[:-1] if uses[n] == 1),
            p.name if with_suffix[p.name] == 1 else names[-1],
        )
        for p, names in zip(paths, choices, strict=True)
    ]


def with_unique_ids(dialogues: Iterable[tuple[str, Dialogue]]) -> Iterator[Dialogue]:
    """Each comes with its file's name. An id that is taken gets #2, #3 and so on."""
    uses, renamed = Counter[str](), 0
    for place, dialogue in dialogues:
        own = dialogue.id
        while uses[own]:
            uses[dialogue.id] += 1
            own = f"{dialogue.id}#{uses[dialogue.id]}"
        uses[own] += 1
        if own != dialogue.id:
            if (renamed := renamed + 1) <= RENAMINGS_SHOWN:
                log.warning("%s: the id %s is taken, so this one is %s", place, dialogue.id, own)
            dialogue = replace(dialogue, id=own)
        yield dialogue
    if renamed > RENAMINGS_SHOWN:
        log.warning("in all, %d ids were taken and got a # and a number", renamed)
