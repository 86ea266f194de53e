"""Redraw the tables and plots of the docs from benchmarks/results.

python -m benchmarks.publish
"""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {"ours": "lattice_attn", "nxnxd": "n × n × d, as published"}
CMDD = {
    "`default`, the shipped model": "cmdd-default",
    "`paper`": "cmdd-paper",
    "MGT as published (Li et al., 2021)": (0.907, 0.776),
    "No model: training mentions, all `present`": "cmdd-matching",
    "`context=dialogue` (sees beyond the window)": "cmdd-dialogue",
}
CHUNYU = {
    "`context=dialogue`, from whole-dialogue labels": "chunyu",
    "No model: terms and aliases, all `present`": "chunyu-matching",
}
CANTEMIST = {
    "This model": "cantemist",
    "As published (Xiong et al., 2020)": (0.868, 0.825, None, 0.825),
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
    tables = {
        suite: speed(machines, suite) for suite in {r["suite"] for m in machines for r in m["rows"]}
    }
    tables |= {
        "cmdd": accuracy(CMDD, FINDINGS),
        "chunyu": accuracy(CHUNYU, FINDINGS),
        "cantemist": accuracy(CANTEMIST, MENTIONS),
        "compile report": compile_report(),
    }
    for page in DOCS.glob("*.md"):
        text = re.sub(
            r"<!-- (?!end)([a-z ]+) -->\n.*?<!-- end -->",
            lambda marker: f"<!-- {marker[1]} -->\n{tables[marker[1]]}\n<!-- end -->",
            page.read_text("utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, "utf-8")
    # A GPU's results take the plots over from a CPU's.
    machine = min(machines, key=lambda machine: machine["hardware"].endswith("cores"))
    plot(machine, "flat", "A FLAT layer, batch 10, forward and backward", DOCS / "flat.png")
    plot(machine, "training", "A training step on one dialogue", DOCS / "long-dialogue.png")


if __name__ == "__main__":
    main()
