"""Choosing among predicted mentions that share characters."""

from collections.abc import Sequence

from mgt.records import Mention


def without_overlaps(mentions: Sequence[Mention]) -> tuple[Mention, ...]:
    """Of two that share a character the likelier stays, or else the longer."""
    taken, kept = bytearray(max((mention.end for mention in mentions), default=0)), []
    for mention in sorted(mentions, key=lambda m: (-m.confidence, m.start - m.end)):
        if not any(taken[mention.start : mention.end]):
            taken[mention.start : mention.end] = b"\1" * (mention.end - mention.start)
            kept.append(mention)
    return tuple(sorted(kept, key=lambda mention: mention.start))


def without_crossings(mentions: Sequence[Mention]) -> tuple[Mention, ...]:
    """Mentions of a type may nest. Of two that coincide or cross, the likelier stays."""
    kept: list[Mention] = []
    reaching: list[Mention] = []
    for mention in sorted(mentions, key=lambda m: (m.start, -m.end)):
        kept += [other for other in reaching if other.end <= mention.start]
        reaching = [other for other in reaching if other.end > mention.start]
        rivals = [
            other
            for other in reaching
            if other.type == mention.type
            and (
                other.end < mention.end or (other.start, other.end) == (mention.start, mention.end)
            )
        ]
        if all(mention.confidence > rival.confidence for rival in rivals):
            reaching = [*(other for other in reaching if other not in rivals), mention]
    return tuple(sorted(kept + reaching, key=lambda m: (m.start, -m.end)))
