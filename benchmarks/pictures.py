"""Draw the README's picture of a lattice from the code's own spans, distances and mask.

python -m benchmarks.pictures
"""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

import torch

from benchmarks import results
from lattice_attn import Layout
from lattice_attn.backends.reference import absmin, visible

# Text, head, tail, turn, is_role.
TOKENS = [
    ("Dr", 0, 0, 0, 1),
    *((character, place, place, 0, 0) for place, character in enumerate("咳嗽吗", 1)),
    ("咳嗽", 1, 2, 0, 0),
    ("Pt", 4, 4, 1, 1),
    *((character, place, place, 1, 0) for place, character in enumerate("有点咳", 5)),
    ("有点", 5, 6, 1, 0),
]
CELL, PLACE = 28, 46
INK, GREY = "#1c2330", "#5b6577"
FILLS = {"role": "#fcefc0", "character": "#e3ecfb", "word": "#d3efdc", "hidden": "#f4f5f7"}


def draw():
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox="0 0 880 380", width="880")
    svg.attrib |= {
        "font-family": "system-ui, sans-serif",
        "font-size": "14",
        "text-anchor": "middle",
    }
    SubElement(svg, "rect", width="880", height="380", fill="white")

    def text(x, y, words, colour=INK, **style):
        SubElement(svg, "text", x=str(x), y=str(y), fill=colour, **style).text = words

    def box(x, y, width, height, kind, words):
        sizes = {"x": x + 1, "y": y + 1, "width": width - 2, "height": height - 2, "rx": 3}
        SubElement(svg, "rect", {name: str(n) for name, n in sizes.items()}, fill=FILLS[kind])
        text(x + width / 2, y + height / 2 + 5, words)

    names, head, tail, turn, is_role = zip(*TOKENS, strict=True)
    text(250, 30, "Two turns as a lattice", **{"font-weight": "bold"})
    for y, label in ((96, "position"), (136, "characters"), (182, "words")):
        text(86, y, label, GREY, **{"text-anchor": "end"})
    for name, first, last, _, role in TOKENS:
        kind = "role" if role else "word" if last > first else "character"
        box(
            96 + PLACE * first,
            156 if kind == "word" else 110,
            PLACE * (last - first + 1),
            42,
            kind,
            name,
        )
        if first == last:
            text(96 + PLACE * (first + 0.5), 96, str(first), GREY)
    notes = (
        "Doctor: “Any cough?”   Patient: “A slight cough.”",
        "Each turn opens with a token for its speaker's role.",
        "A word and its characters are tokens side by side.",
    )
    for line, note in enumerate(notes):
        text(260, 250 + 24 * line, note, GREY)

    spans = Layout.from_spans(head, tail, None, turn, is_role).spans
    seen = visible(spans[None], Layout.from_spans([], []).mask)[0]
    first, last = torch.tensor([head, tail])
    distance = absmin(first[:, None], last[:, None], first, last)
    text(700, 30, "Who sees whom, and at what distance", **{"font-weight": "bold"})
    for i, name in enumerate(names):
        text(554, 70 + CELL * (i + 0.68), name, **{"text-anchor": "end"})
        text(560 + CELL * (i + 0.5), 62, name, **{"font-size": "12"})
        for j in range(len(names)):
            kind = "hidden" if not seen[i, j] else "character" if turn[i] == turn[j] else "role"
            box(
                560 + CELL * j,
                70 + CELL * i,
                CELL,
                CELL,
                kind,
                str(int(distance[i, j])) * bool(seen[i, j]),
            )
    text(700, 370, "A row is a query. Grey pairs are masked.", GREY)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


if __name__ == "__main__":
    (results.ROOT / "docs" / "lattice.svg").write_text(draw(), "utf-8")
