"""Five-turn windows, and their labels where a dialogue is labelled message by message."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from mgt.records import Dialogue, Label, Message, Window

if TYPE_CHECKING:  # readers import this module, and a lattice would bring torch with it
    from mgt.text.lattice import Lattice, Turns

WINDOW_TURNS = 5


class LabelledTurns(NamedTuple):
    turns: "Turns"
    labels: tuple[Label, ...]


def sliding(turns: int) -> list[tuple[int, int]]:
    """Every run of five turns, or all the turns if there are fewer."""
    firsts = range(max(turns - WINDOW_TURNS, 0) + 1) if turns else ()
    return [(first, min(first + WINDOW_TURNS, turns)) for first in firsts]


def windows_in(lattice: "Lattice") -> list["Turns"]:
    """The sliding windows, none of which crosses a cut in a long speech.

    The last layer is quadratic in a window, so five full turns would cost far more than five times
    one.
    """
    return [
        (start + first, start + last)
        for start, stop in pairwise([0, *lattice.cuts, lattice.turns])
        for first, last in sliding(stop - start)
    ]


def window_of(messages: Sequence[Message], start: int, stop: int) -> Window:
    """`messages[start:stop]` with their distinct labels, in order of first mention."""
    labels: dict[Label, None] = {
        span.label: None
        for message in messages[start:stop]
        for span in sorted(message.spans or (), key=lambda span: span.start)
    }
    return Window(start, stop, tuple(labels))


def has_windows(dialogue: Dialogue) -> bool:
    if dialogue.windows is not None:
        return bool(dialogue.windows)
    return dialogue.has_spans and any(message.role != "ignored" for message in dialogue.messages)


def labelled_windows(dialogue: Dialogue, lattice: "Lattice") -> list[LabelledTurns]:
    """The windows that the corpus gives, or else the sliding ones that its spans imply."""
    if dialogue.windows is not None:
        return [
            LabelledTurns(lattice.turns_of(w.start, w.stop), w.labels) for w in dialogue.windows
        ]
    return labelled_by_spans(dialogue, lattice, windows_in(lattice) if dialogue.has_spans else ())


def labelled_by_spans(
    dialogue: Dialogue, lattice: "Lattice", windows: Iterable["Turns"]
) -> list[LabelledTurns]:
    """Each window with the distinct labels that start in it, in order of first mention."""
    by_turn: defaultdict[int, list[Label]] = defaultdict(list)
    for number, message in enumerate(dialogue.messages):
        for span in sorted(message.spans or (), key=lambda span: span.start):
            by_turn[lattice.turn_at(number, span.start)].append(span.label)
    return [
        LabelledTurns(turns, tuple({label: None for t in range(*turns) for label in by_turn[t]}))
        for turns in windows
    ]


def window_breaks(dialogue: Dialogue) -> set[int]:
    """The messages at which a given window starts or stops, where a turn must do so too."""
    return {edge for window in dialogue.windows or () for edge in (window.start, window.stop)}
