"""Redraw the tables and plots of the README and the docs from benchmarks/results.

python -m benchmarks.publish
"""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
NAMES = {"ours": "lattice_attn", "nxnxd": "n × n × d, as published"}
MGT_PAPER, SPAN_PAPER = (0.907, 0.776), (0.868, 0.825, None, 0.825)
CMDD = {
    "`default`, the shipped model": "cmdd-default",
    "`paper`": "cmdd-paper",
    "MGT as published (Li et al., 2021)": MGT_PAPER,
    "No model: training mentions, all `present`": "cmdd-matching",
    "`context=dialogue` (sees beyond the window)": "cmdd-dialogue",
}
CHUNYU = {
    "`context=dialogue`, from whole-dialogue labels": "chunyu",
    "No model: terms and aliases, all `present`": "chunyu-matching",
}
CANTEMIST = {
    "This model": "cantemist",
    "As published (Xiong et al., 2020)": SPAN_PAPER,
    "No model: a dictionary of training mentions": "cantemist-dictionary",
}
FINDINGS = {
    "Term": "term",
    "Full": "full",
    "Term, by dialogue": "dialogue.term",
    "Full, by dialogue": "dialogue.full",
}
MENTIONS = {
    "Recognition": "ner",
    "Normalisation": "norm",
    "Recognition, no metastasis": "ner_no_metastasis",
    "Normalisation, no metastasis": "norm_no_metastasis",
}


def stored(name):
    return json.loads((results.FOLDER / name).read_text())


def accuracy(runs, columns):
    """A run is the name of a recorded score, or a paper's own figures."""
    lines = [["F1", *columns]]
    for title, run in runs.items():
        values = list(run) + [None] * len(columns)
        if isinstance(run, str):
            scores = stored(f"accuracy/{run}.json")
            scores |= {
                f"dialogue.{key}": value for key, value in scores.get("dialogue", {}).items()
            }
            values = [scores[key]["f1"] for key in columns.values()]
        lines.append([title, *("" if v is None else f"{v:.3f}" for v in values[: len(columns)])])
    return results.markdown(lines)


def speed(machines, suite):
    tables = []
    for machine in machines:
        if rows := [row for row in machine["rows"] if row["suite"] == suite]:
            tables.append(
                f"{machine['hardware']}, torch {rows[0]['torch']}:\n\n{results.table(rows)}"
            )
    return "\n\n".join(tables)


def compile_report():
    report = stored("compile-sm90.json")
    header = ["kernel", *next(iter(report.values()))]
    return results.markdown(
        [header, *([f"`{name}`", *map(str, row.values())] for name, row in report.items())]
    )


def headlines(machine):
    def find(suite, start):
        rows = results.by_workload(row for row in machine["rows"] if row["suite"] == suite)
        return next(own for workload, own in rows.items() if workload.startswith(start))

    def beside(own, words):
        ours, peer = own[results.OURS], results.fastest_peer(own)
        lead = peer["ms"] / ours["ms"]
        return (
            f"{lead:.1f}× as fast as {words}, in {ours['mib']:,.0f} MiB against {peer['mib']:,.0f}"
        )

    def attention(name):
        own = find("attention", name)
        tokens = re.search(r"[\d,]+ tokens", own[results.OURS]["workload"])[0]
        title = f"Attention on {tokens} of real dialogue, forward and backward"
        return title, beside(own, "the fastest tuned peer")

    def scores(name, keys, published):
        own = " / ".join(f"{stored(f'accuracy/{name}.json')[key]['f1']:.3f}" for key in keys)
        return f"{own}; the paper has {published[0]} / {published[1]}"

    longest = find("training", "one dialogue of 100,000")[results.OURS]
    many = find("commands", "mgt extract, 10,000")[results.OURS]
    lines = {
        f"Measured on {machine['hardware']}": "[All figures](docs/benchmarks.md)",
        **dict(map(attention, ["medium", "large"])),
        "A FLAT layer at 200 characters, forward and backward": beside(
            find("flat", "200 "), "the published form"
        ),
        "A training step on one dialogue of 100,000 characters": f"{longest['mib'] / 1024:.1f} GiB",
        "`mgt extract` on whole consultations": f"{10_000_000 / many['ms']:.0f} a second",
        "The shipped model on CMDD test, Term / Full F1": scores(
            "cmdd-default", ["term", "full"], MGT_PAPER
        ),
        "The span model on CANTEMIST test, recognition / normalisation F1": scores(
            "cantemist", ["ner", "norm"], SPAN_PAPER
        ),
    }
    return results.markdown(list(lines.items()))


def plot(machine, suite, title, path):
    rows = [row for row in machine["rows"] if row["suite"] == suite and "size" in row]
    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle(f"{title} ({machine['hardware']})", size=11)
    for axes, (key, label, unit) in zip(
        figure.subplots(1, 2), [("ms", "seconds", 1000), ("mib", "peak GiB", 1024)], strict=True
    ):
        for contender, name in NAMES.items():
            if points := sorted(
                (r["size"], r[key] / unit) for r in rows if r["contender"] == contender
            ):
                axes.plot(*zip(*points, strict=True), "o-", label=name)
        axes.set(xlabel="characters", ylabel=label, xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    if len(axes.lines) > 1:
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main():
    machines = [stored(path.name) for path in sorted(results.FOLDER.glob("speed-*.json"))]
    # A GPU's results take the headlines and plots over from a CPU's, once it has run every suite.
    machine = max(
        machines,
        key=lambda m: (
            len({row["suite"] for row in m["rows"]}),
            not m["hardware"].endswith("cores"),
        ),
    )
    tables = {
        suite: speed(machines, suite) for suite in {r["suite"] for m in machines for r in m["rows"]}
    }
    tables |= {
        "cmdd": accuracy(CMDD, FINDINGS),
        "chunyu": accuracy(CHUNYU, FINDINGS),
        "cantemist": accuracy(CANTEMIST, MENTIONS),
        "compile report": compile_report(),
        "headlines": headlines(machine),
    }
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        text = re.sub(
            r"<!-- (?!end)([a-z ]+) -->\n.*?<!-- end -->",
            lambda marker: f"<!-- {marker[1]} -->\n{tables[marker[1]]}\n<!-- end -->",
            page.read_text("utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, "utf-8")
    plot(machine, "flat", "A FLAT layer, batch 10, forward and backward", DOCS / "flat.png")
    plot(machine, "training", "A training step on one dialogue", DOCS / "long-dialogue.png")


if __name__ == "__main__":
    main()
