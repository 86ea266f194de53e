"""A small invented corpus. The answer that decides a status comes a turn after its term."""

import json
import random

from tests.commands import assignments

NAMES = {"发热": ["发热", "发烧"], "咳嗽": ["咳嗽"], "腹泻": ["腹泻", "拉肚子"], "呕吐": ["呕吐"]}
ANSWERS = {"present": ["有的", "是的"], "absent": ["没有", "不会"], "uncertain": ["不清楚"]}
TINY = {"width": 32, "heads": 2, "feed_forward": 64, "encoder_layers": 2, "decoder_layers": 1}
QUICK = assignments(**TINY, epochs=1, pretrain_epochs=0, answer_swaps=0, batch_tokens=512)
QUICK_MENTIONS = [
    "--device=cpu",
    *assignments(width=32, heads=2, feed_forward=64, encoder_layers=2),
    *assignments(epochs=1, batch_tokens=512, precision="fp32"),
]


def dialogues(count, seed=0, names=NAMES, answers=ANSWERS):
    draw = random.Random(seed)
    for number in range(count):
        told, asked = draw.sample(list(names), 2)
        status = draw.choice(list(answers))
        messages = [
            message("doctor", "孩子{}吗？", asked, draw.choice(names[asked]), status),
            {"role": "patient", "content": draw.choice(answers[status]), "spans": []},
        ]
        if draw.random() < 0.6:
            messages.insert(
                0, message("patient", "宝宝{}两天了", told, draw.choice(names[told]), "present")
            )
        messages += [
            {"role": "doctor", "content": "多喝水" + "。" * draw.randrange(3), "spans": []}
        ]
        yield {"id": f"d{number}", "messages": messages}


def message(role, template, term, name, status):
    start = template.index("{")
    span = {"start": start, "end": start + len(name), "term": term, "status": status}
    return {"role": role, "content": template.format(name), "spans": [span]}


def labelled_as_a_whole(records):
    for record in records:
        labels = [span for message in record["messages"] for span in message.pop("spans")]
        yield record | {"labels": labels}


def write(path, records):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return path
