"""Scores that `mgt evaluate` does not give, as JSON.

python -m benchmarks.statuses cases FILE [MODEL]       invented exchanges, by kind; lists the misses
python -m benchmarks.statuses chip FILE [MODEL]        statuses on CHIP, apart from term names
python -m benchmarks.statuses confidence DATA [MODEL]  the share of findings that are right
python -m benchmarks.statuses alone DATA [MODEL]       each window read without the rest
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import mgt
from mgt.dialogue.labels import labels_of
from mgt.dialogue.scoring import fold, mean_scores
from mgt.dialogue.windows import window_of

SIGNS = {"present": "+", "absent": "-", "uncertain": "?"}
ROLES = {"D": "doctor", "P": "patient"}
CHIP = {"阳性": "present", "阴性": "absent"}


def read_cases(path):
    """The kind, messages and conditions of each line. The file's head explains them."""
    for line in Path(path).read_text("utf-8").splitlines():
        if line.strip() and not line.startswith("#"):
            kind, said, wanted = line.split("\t")
            messages = [{"role": ROLES[m[0]], "content": m[2:]} for m in said.split(" / ")]
            yield kind, messages, [condition.split("=") for condition in wanted.split()]


def holds(findings, messages, subject, allowed):
    if subject.startswith("~"):
        words = subject[1:]
        places = [
            (number, start, start + len(words))
            for number, message in enumerate(messages)
            for start in range(len(message["content"]))
            if message["content"].startswith(words, start)
        ]
        findings = [finding for finding in findings if _touches(finding, places)]
    elif subject != "*":
        findings = [finding for finding in findings if finding.term == subject]
    return ({SIGNS[finding.status] for finding in findings} or {"0"}) <= set(allowed)


def cases(path, extractor):
    listed, passed = list(read_cases(path)), defaultdict(list)
    found = extractor.extract_many(messages for _, messages, _ in listed)
    for (kind, messages, conditions), findings in zip(listed, found, strict=True):
        passed[kind].append(all(holds(findings, messages, *pair) for pair in conditions))
        if not passed[kind][-1]:
            said = " / ".join(f"{m['role'][0]}:{m['content']}" for m in messages)
            got = " ".join(f"{f.term}{SIGNS[f.status]}{f.confidence:.2f}" for f in findings)
            print(kind, said, *map("=".join, conditions), "got", got, file=sys.stderr)
    passed["all"] = [result for results in passed.values() for result in results]
    return {kind: {"passed": sum(results), "of": len(results)} for kind, results in passed.items()}


def chip(path, extractor):
    """A named term counts if its present and absent mentions all agree.

    It is flipped if a finding on one of them has the opposite status, else right if one has the
    same. Precision is the share of findings that lie on any labelled mention.
    """
    records = [
        json.loads(line)["dialog_info"] for line in Path(path).read_text("utf-8").splitlines()
    ]
    dialogues = [
        [{"role": m["sender"], "content": m["text"]} for m in record] for record in records
    ]
    counts = defaultdict(Counter)
    for record, findings in zip(records, extractor.extract_many(dialogues), strict=True):
        mentions = [(n, mention) for n, message in enumerate(record) for mention in message["ner"]]
        terms = defaultdict(list)
        for number, mention in mentions:
            if mention["name"] != "undefined" and mention["attr"] in CHIP:
                terms[mention["name"]].append((CHIP[mention["attr"]], (number, *mention["range"])))
        for statuses, places in (zip(*own, strict=True) for own in terms.values()):
            if len(set(statuses)) == 1:
                found = {finding.status for finding in findings if _touches(finding, places)}
                flipped = bool(found & set(CHIP.values()) - set(statuses))
                counts[statuses[0]].update(
                    of=1, flipped=flipped, right=not flipped and statuses[0] in found
                )
        places = [(number, *mention["range"]) for number, mention in mentions]
        counts["findings"].update(
            of=len(findings), labelled=sum(_touches(f, places) for f in findings)
        )
    return {name: {key: int(n) for key, n in own.items()} for name, own in counts.items()}


def confidence(path, extractor):
    """By tenths of confidence, for the findings whose term the data labels."""
    dialogues, counts = list(mgt.read_dialogues(path)), defaultdict(Counter)
    terms = {label.term for dialogue in dialogues for label in labels_of(dialogue)}
    for dialogue, findings in zip(dialogues, extractor.extract_many(dialogues), strict=True):
        whole = range(len(dialogue.messages))
        gold = fold(window_of(dialogue.messages, n, n + 1).labels for n in whole)
        for finding in findings:
            if finding.term in terms:
                tenth = f"{min(int(10 * finding.confidence), 9) / 10}"
                counts[tenth].update(of=1, right=int((finding.term, finding.status) in gold))
    return dict(sorted(counts.items()))


def alone(path, extractor):
    """The MGT paper's protocol, in which a model sees nothing beyond a window."""
    windows = [(d, window) for d in mgt.read_dialogues(path) for window in d.windows]
    terms = {label.term for _, window in windows for label in window.labels}
    parts = (mgt.Dialogue(str(n), d.messages[w.start : w.stop]) for n, (d, w) in enumerate(windows))
    found = (
        [(f.term, f.status) for f in own if f.term in terms]
        for own in extractor.extract_many(parts)
    )
    pairs = [(w.labels, fold([own])) for (_, w), own in zip(windows, found, strict=True)]
    return {"windows": len(pairs), **mean_scores(pairs)}


def _touches(finding, places):
    return any(
        at.turn == number and at.start < end and start < at.end
        for at in finding.evidence
        for number, start, end in places
    )


if __name__ == "__main__":
    ways = {way.__name__: way for way in (cases, chip, confidence, alone)}
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in ways:
        sys.exit(__doc__)
    print(json.dumps(ways[sys.argv[1]](sys.argv[2], mgt.Extractor.load(*sys.argv[3:]))))
