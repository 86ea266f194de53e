"""CoNLL files: a token on each line with its label last, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise

from mgt.errors import InputError
from mgt.io.files import File
from mgt.records import Mention, Report
from mgt.spans.overlaps import without_overlaps
from mgt.spans.subwords import UNSPACED, edges_of

SUFFIXES = (".conll", ".bio", ".iob", ".iob2", ".bmes", ".bioes", ".iobes")
# The letters of a mention's first, middle, last and only token.
SCHEMES = {"bio": tuple("BIIB"), "bmes": tuple("BMES"), "bioes": tuple("BIES")}
LABEL = re.compile(r"[O0o]|([BIMESLU])(?:[-_](\S+))?")  # L and U are BILOU's names for E and S
UNTYPED = "ENTITY"
NOT_A_TOKEN = re.compile(r"-DOCSTART-|# ?\w[\w. ]* = ")
WITH_INDEX = re.compile(
    r"(\ufffd+|.)\d+"
)  # in the Weibo corpus: a character, and its place in its word
TOKEN = re.compile(rf"[^\W{UNSPACED}]+|\S")
IS_UNSPACED = re.compile(rf"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")
TELLING_LINES = 50


def looks_labelled(file: File, share: float) -> bool:
    """Whether that share of its first lines end in a label. Such a file is often train.txt."""
    lines = (line for line in file.lines() if line.strip() and not NOT_A_TOKEN.match(line))
    rows = [_cells(line) for line in islice(lines, TELLING_LINES)]
    labels = [row[-1] for row in rows if len(row) > 1 and LABEL.fullmatch(row[-1])]
    is_telling = any(len(label) > 2 for label in labels) or labels.count("O") > 4
    return is_telling and len(labels) >= share * len(rows)


def read(file: File, needs_labels: bool) -> Iterator[Report]:
    """A report for each sentence. Its tokens are joined as their script is written."""
    lines = [
        (number, _cells(line))
        for number, line in enumerate(file.lines(), 1)
        if not NOT_A_TOKEN.match(line)
    ]
    words = [cells[0] for _, cells in lines if cells]
    if not words:
        raise InputError(f"{file.name}: is empty")
    is_chinese = 2 * sum(bool(IS_UNSPACED.match(word)) for word in words) > len(words)
    if is_chinese and all(WITH_INDEX.fullmatch(word) for word in words):
        lines = [(n, [WITH_INDEX.sub(r"\1", c[0]), *c[1:]] if c else c) for n, c in lines]
    runs = groupby(lines, lambda line: bool(line[1]))
    for number, rows in enumerate((list(run) for is_text, run in runs if is_text), 1):
        text, tokens = _joined([cells[0] for _, cells in rows], is_chinese)
        labels = [_label(cells, f"{file.name}:{n}") for n, cells in rows] if needs_labels else []
        mentions = (
            Mention(start := tokens[first][0], end := tokens[last][1], text[start:end], kind)
            for first, last, kind in _spans(labels)
        )
        yield Report(f"{file.path.stem}-{number}", text, tuple(mentions), tuple(tokens))


def lines_of(report: Report, scheme: str) -> str:
    """One label for each token cannot show nested mentions, so the likelier of two stays."""
    tokens, (first, middle, last, only) = report.tokens or _tokens_of(report), SCHEMES[scheme]
    starting, ending = ({token[side]: n for n, token in enumerate(tokens)} for side in (0, 1))
    labels = ["O"] * len(tokens)
    for mention in without_overlaps(report.mentions):
        a, z = starting[mention.start], ending[mention.end]
        letters = only if a == z else first + middle * (z - a - 1) + last
        labels[a : z + 1] = [f"{letter}-{'_'.join(mention.type.split())}" for letter in letters]
    rows = zip(tokens, labels, strict=True)
    return "".join(f"{report.text[start:end]}\t{label}\n" for (start, end), label in rows) + "\n"


def _cells(line: str) -> list[str]:
    """In a file of characters, a space is a token too."""
    cells = re.split(r"[ \t]+", line.rstrip(" \t\r\n")) if line.strip() else []
    if cells and not cells[0]:
        return [" ", *cells[1:]] if len(cells) == 2 and LABEL.fullmatch(cells[1]) else cells[1:]
    return cells


def _label(cells: Sequence[str], place: str) -> tuple[str | None, str]:
    if len(cells) < 2 or not (label := LABEL.fullmatch(cells[-1])):
        raise InputError(
            f"{place}: {' '.join(cells)!r:.60} is not a token and its label; a label is O, or one "
            "of B, I, M, E and S with a type, as in B-DISEASE"
        )
    return label[1], label[2] or UNTYPED


def _joined(words: Sequence[str], is_chinese: bool) -> tuple[str, list[tuple[int, int]]]:
    pieces, tokens, end = [], [], 0
    for before, word in pairwise(["", *words]):
        are_latin_words = len(before + word) > 2 and (before[-1:] + word[0]).isascii()
        has_space = bool(before) and (not is_chinese or (are_latin_words and word[0].isalpha()))
        pieces.append(" " * has_space + word)
        tokens.append((end + has_space, end := end + len(pieces[-1])))
    return "".join(pieces), tokens


def _spans(labels: Sequence[tuple[str | None, str]]) -> list[tuple[int, int, str]]:
    """As conlleval reads them: a label that cannot go on with a mention starts one."""
    spans: list[tuple[int, int, str]] = []
    is_open = False
    for place, (letter, kind) in enumerate(labels):
        if letter and letter in "IMEL" and is_open and spans[-1][2] == kind:
            spans[-1] = spans[-1][0], place, kind
        elif letter:
            spans.append((place, place, kind))
        is_open = letter in ("B", "I", "M")
    return spans


def _tokens_of(report: Report) -> list[tuple[int, int]]:
    places = sorted({0, *edges_of(report), len(report.text)})
    return [m.span() for a, z in pairwise(places) for m in TOKEN.finditer(report.text, a, z)]
