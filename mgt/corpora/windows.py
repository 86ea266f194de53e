"""Five-turn windows, and their labels where a dialogue is labelled message by message."""

from collections.abc import Sequence

from mgt.records import WINDOW_TURNS, Dialogue, Label, Message, Window


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """The number of each turn's first message, and last the number of messages."""
    starts, speaker = [], None
    for number, message in enumerate(messages):
        if message.role not in (speaker, "ignored"):
            starts.append(number)
            speaker = message.role
    return [*starts, len(messages)]


def sliding(turns: int) -> list[tuple[int, int]]:
    """Every run of five turns, or all the turns if there are fewer."""
    firsts = range(max(turns - WINDOW_TURNS, 0) + 1) if turns else ()
    return [(first, min(first + WINDOW_TURNS, turns)) for first in firsts]


def window_of(messages: Sequence[Message], start: int, stop: int) -> Window:
    """`messages[start:stop]` with their distinct labels, in order of first mention."""
    labels: dict[Label, None] = {
        span.label: None
        for message in messages[start:stop]
        for span in sorted(message.spans or (), key=lambda span: span.start)
    }
    return Window(start, stop, tuple(labels))


def labelled_windows(dialogue: Dialogue) -> Sequence[Window]:
    """The windows that the corpus gives, or else those that its spans imply."""
    if dialogue.windows is not None or not dialogue.has_spans:
        return dialogue.windows or ()
    return sliding_windows(dialogue.messages)


def sliding_windows(messages: Sequence[Message]) -> list[Window]:
    starts = turn_starts(messages)
    return [window_of(messages, starts[a], starts[z]) for a, z in sliding(len(starts) - 1)]


def window_breaks(dialogue: Dialogue) -> set[int]:
    """The messages at which a given window starts or stops, where a turn must do so too."""
    return {edge for window in dialogue.windows or () for edge in (window.start, window.stop)}
