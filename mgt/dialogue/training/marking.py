"""Spans for the mention model to learn from, where a corpus does not mark them all."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.reading import SURE, MentionReader, Sighting
from mgt.dialogue.mentions.terms import Names, term_by_name
from mgt.dialogue.statuses import relabelled
from mgt.dialogue.training.subjects import ANY_TERM
from mgt.dialogue.training.variations import ANY_STATUS
from mgt.records import UNLISTED, Dialogue, Label, Message, Span, is_doctors
from mgt.text.lexicon import Lexicon, normalise


def renamed(dialogue: Dialogue, terms: Mapping[str, str]) -> Dialogue:
    """With each label's term replaced as `terms` says."""

    def each(labels: Iterable[Label]) -> tuple[Label, ...]:
        return tuple(Label(terms.get(term, term), status) for term, status in labels)

    return relabelled(dialogue, each)


def marked(
    dialogues: Sequence[Dialogue], names: Names, teacher: MentionModel | None
) -> Iterator[Dialogue]:
    """The dialogues, which are in plain form, with spans in every message.

    `names` has the terms that their labels speak of. Labels with no place go wherever their term is
    named or the teacher finds it. The teacher also marks what the labels are silent on, which
    would otherwise be unlearned.
    """
    by_name = term_by_name(names)
    lexicon = Lexicon(by_name)
    reader = teacher and MentionReader(teacher, names)
    readings = reader and reader.read([reader.model.prepare(d) for d in dialogues])
    for index, dialogue in enumerate(dialogues):
        seen: dict[int, list[Sighting]] = {}
        for sighting in readings[index] if readings else ():
            if sighting.probability > SURE:
                seen.setdefault(sighting.message, []).append(sighting)
        messages = []
        for number, message in enumerate(dialogue.messages):
            spans, own = list(message.spans or ()), seen.get(number, [])
            if not dialogue.has_spans and (labels := _labels_around(dialogue, number)) is not None:
                named = [
                    (a, z, by_name[normalise(message.text[a:z])])
                    for a, z in lexicon.find(message.text)
                ]
                for start, end, term in (
                    *named,
                    *((s.start, s.end, s.term) for s in own if s.term),
                ):
                    _add(
                        spans, Span(start, end, Label(ANY_TERM, _status_of(term, labels, message)))
                    )
            elif dialogue.has_spans and message.spans is None:
                messages.append(message)
                continue
            for sighting in own:
                if teacher and not sighting.term:
                    _add(spans, Span(sighting.start, sighting.end, _label_of(sighting, teacher)))
            messages.append(Message(message.role, message.text, tuple(spans)))
        yield Dialogue(dialogue.id, tuple(messages))


def share_named(dialogues: Sequence[Dialogue], names: Names) -> float:
    """Of the findings that have no span, the share whose term the text names."""
    by_name = term_by_name(names)
    lexicon, named = Lexicon(by_name), []
    for dialogue in dialogues:
        text = normalise("\n".join(message.text for message in dialogue.messages))
        found = {by_name[text[start:end]] for start, end in lexicon.find(text)}
        labels = {*(dialogue.labels or ()), *(x for w in dialogue.windows or () for x in w.labels)}
        named += [dialogue.has_spans or label.term in found for label in labels]
    return sum(named) / len(named) if named else 1.0


def _labels_around(dialogue: Dialogue, message: int) -> Collection[Label] | None:
    if dialogue.labels is not None or dialogue.windows is None:
        return dialogue.labels
    return [x for w in dialogue.windows if w.start <= message < w.stop for x in w.labels]


def _status_of(term: str, labels: Collection[Label], message: Message) -> str:
    """The last one given, and where there are two the speaker's own side's.

    A term that is named but not labelled teaches no status: labellers often just left it out.
    """
    statuses = [label.status for label in labels if label.term == term]
    own = [status for status in statuses if is_doctors(status) == (message.role == "doctor")]
    return [ANY_STATUS, *statuses, *own][-1]


def _label_of(sighting: Sighting, teacher: MentionModel) -> Label:
    term = sighting.thing if sighting.thing in teacher.terms.term_ids else UNLISTED
    return Label(term, list(teacher.terms.status_ids)[int(sighting.statuses.argmax())])


def _add(spans: list[Span], new: Span) -> None:
    if all(span.end <= new.start or new.end <= span.start for span in spans):
        spans.append(new)
