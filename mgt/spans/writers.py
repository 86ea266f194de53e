"""The forms of reports' mentions in one file."""

from functools import partial

from mgt.io.page import Mark, page_form, page_parts, pieces_of
from mgt.io.results import Form
from mgt.records import Report
from mgt.spans import conll, json_spans

OWN_LINES = r'\{"id": "([^"\\]|\\.)*", "mentions": \[(\]\}|\{"start[^\n]*"confidence)'
LIKE_GOLD = "(?!)"  # nothing tells such a file from people's labels, so it takes --overwrite


def forms() -> dict[str, Form[Report]]:
    def cmeee(includes_end: bool) -> Form[Report]:
        entry = partial(json_spans.cmeee_entry, includes_end=includes_end)
        return Form(entry, LIKE_GOLD, head="[\n", between=",\n", foot="\n]\n")

    return {
        "jsonl": Form(json_spans.own_line, OWN_LINES),
        "html": page_form("Mentions", _section),
        "doccano": Form(json_spans.doccano_line, LIKE_GOLD),
        "cmeee": cmeee(includes_end=False),
        "cmeee-v1": cmeee(includes_end=True),
        **{name: Form(partial(conll.lines_of, scheme=name), LIKE_GOLD) for name in conll.SCHEMES},
    }


def _section(report: Report) -> str:
    marks = [Mark(m.start, m.end, "other", m.code or m.type) for m in report.mentions]
    return str(page_parts().tagged(report, pieces_of(report.text, marks)))
