"""Scores without a model, printed as the commands' own `--json` prints them.

python -m benchmarks.baselines mentions TRAIN DATA         training mentions, all called present
python -m benchmarks.baselines aliases TRAIN ALIASES DATA  terms and their aliases, likewise
python -m benchmarks.baselines dictionary TRAIN... DATA    brat mentions with their usual code
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.prediction.evaluation import Comparison, final_labels, summarise
from mgt.dialogue.readers.chunyu import read_aliases
from mgt.dialogue.readers.dialogues import read_dialogues
from mgt.dialogue.scoring import fold
from mgt.dialogue.windows import labelled_windows, window_breaks
from mgt.records import Label, Mention
from mgt.spans import corpora
from mgt.spans.scoring import score_mentions
from mgt.text.lattice import build_lattice


def mentions(train, data):
    dialogues = list(read_dialogues(train))
    messages = [message for dialogue in dialogues for message in dialogue.messages]
    spans = [(m.text[s.start : s.end], s.label.term) for m in messages for s in m.spans]
    text, names = "\n".join(message.text for message in messages), {}
    for name, term in _reliable(spans, text.count).items():
        names.setdefault(term, []).append(name)
    return _match(LabelSet().extended(dialogues, names), data)


def aliases(train, names, data):
    return _match(LabelSet().extended(list(read_dialogues(train)), read_aliases(names)), data)


def dictionary(*paths):
    *splits, data = ([*corpora.read_labelled(path)] for path in paths)
    train = [report for split in splits for report in split]
    text = "\n".join(report.text.lower() for report in train)
    known = _reliable(
        [(m.text.lower(), (m.type, m.code)) for r in train for m in r.mentions], text.count
    )
    longest_first = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\w)(?:{longest_first})(?!\w)")
    found = {
        report.id: [
            Mention(*m.span(), m[0], *known[m[0]]) for m in pattern.finditer(report.text.lower())
        ]
        for report in data
    }
    return score_mentions({report.id: report.mentions for report in data}, found)


def _reliable(pairs, occurrences):
    """Each name's usual label, unless under a fifth of the name's occurrences are mentions."""
    marked = Counter(name for name, _ in pairs)
    usual = dict(pair for pair, _ in reversed(Counter(pairs).most_common()))
    return {name: label for name, label in usual.items() if 5 * marked[name] >= occurrences(name)}


def _match(labels, data):
    comparisons = []
    for dialogue in read_dialogues(data):
        named = [
            [Label(term, "present") for *_, term in labels.names_in(m.text)]
            for m in dialogue.messages
        ]
        lattice = build_lattice(dialogue.messages, breaks=window_breaks(dialogue))
        gold, firsts = (
            labelled_windows(dialogue, lattice),
            lattice.message[lattice.turn_starts[:-1]],
        )
        firsts = [*firsts, len(named)]
        windows = [(labels, fold(named[firsts[a] : firsts[z]])) for (a, z), labels in gold]
        whole = final_labels(dialogue, gold), fold([found for _, found in windows] or named)
        comparisons.append(Comparison(windows, whole))
    return summarise(comparisons)


if __name__ == "__main__":
    ways = {way.__name__: way for way in (mentions, aliases, dictionary)}
    if len(sys.argv) < 4 or sys.argv[1] not in ways:
        sys.exit(__doc__)
    print(json.dumps(ways[sys.argv[1]](*map(Path, sys.argv[2:]))))
