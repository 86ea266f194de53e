"""Redraw the tables and plots of the README and the docs from benchmarks/results.

python -m benchmarks.publish
"""

import json
import re
import tomllib
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks import results

DOCS = results.ROOT / "docs"
UNMEASURED = "Not measured."
NAMES = {"ours": "lattice_attn", "nxnxd": "n × n × d, as published"}
MGT_PAPER, SPAN_PAPER = (0.907, 0.776), (0.868, 0.825, None, 0.825)
SHIPPED_CMDD = {
    "The shipped model": "cmdd-default",
    "The same, given each window alone": "cmdd-alone",
}
CMDD = SHIPPED_CMDD | {
    "On Chinese BERT": "cmdd-bert",
    "The shipped model, tuned on 35 Chunyu dialogues": "cmdd-tuned",
    "`decoder`, as shipped in 0.1.0": "cmdd-decoder",
    "`paper`": "cmdd-paper",
    "MGT as published (Li et al., 2021)": MGT_PAPER,
    "No model: training mentions, all `present`": "cmdd-matching",
}
CHUNYU = {
    "The shipped model with `--terms`": "chunyu-terms",
    "The same, tuned on 35 dialogues": "chunyu-tuned",
    "No model: terms and aliases, all `present`": "chunyu-matching",
}
CANTEMIST = {
    "The preset": "cantemist",
    "Three models that vote": "cantemist-vote",
    "As published (Xiong et al., 2020)": SPAN_PAPER,
    "No model: a dictionary of training mentions": "cantemist-dictionary",
}
NAMES_IN_CHINESE = {"With jieba's dictionary": "lexicon", "With no lexicon": "plain"}
PUBLISHED_NAMES = {  # on Weibo and Resume, with BERT
    "SoftLexicon, as published": ("0.705", "0.961"),
    "FLAT, as published": ("0.686", "0.959"),
    "A CRF and no lexicon, as published": ("0.688", "0.957"),
}
HEADLINES = {  # a suite, and the start of a workload
    "medium": ("attention", r"medium: (?P<size>[\d,]+) tokens, (?!cmdd)"),
    "large": ("attention", r"large: (?P<size>[\d,]+) tokens, (?!cmdd)"),
    "flat": ("flat", "200 "),
    "speech": ("huggingface", r"Wav2Vec2-BERT, (?P<size>[\d,]+) frames, forward$"),
    "step": ("training", "for each labelled window"),
    "long": ("training", "one dialogue of 100,000"),
    "extract": ("commands", r"mgt extract, (?P<size>[\d,]+) dialogues"),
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
            values = [scores.get(key, {}).get("f1") for key in columns.values()]
        lines.append([title, *("" if v is None else f"{v:.3f}" for v in values[: len(columns)])])
    return results.markdown(lines)


def chinese_names():
    """The mean over the recorded seeds, and then each."""

    def cell(run):
        paths = sorted(results.FOLDER.glob(f"accuracy/{run}-*.json"))
        f1 = [json.loads(path.read_text())["ner"]["f1"] for path in paths]
        each = f" ({', '.join(f'{x:.3f}' for x in f1)})" * (len(f1) > 1)
        return f"{fmean(f1):.3f}{each}" if f1 else ""

    lines = [["F1", "Weibo", "Resume"]]
    for title, run in NAMES_IN_CHINESE.items():
        lines.append([title, cell(f"weibo-{run}"), cell(f"resume-{run}")])
    return results.markdown(lines + [[title, *f1] for title, f1 in PUBLISHED_NAMES.items()])


def model_card():
    def share(part, counts):
        return f"{counts[part] / counts['of']:.1%}"

    kinds, chip, tenths = (
        stored(f"accuracy/{name}.json") for name in ("cases", "chip", "confidence")
    )
    tables = {
        "cases": [
            ["Kind", "Passed"],
            *([k, f"{n['passed']} of {n['of']}"] for k, n in kinds.items()),
        ],
        "chip": [
            ["Terms that are", "Count", "Right", "Flipped"],
            *(
                [s, str(chip[s]["of"]), share("right", chip[s]), share("flipped", chip[s])]
                for s in ("present", "absent")
            ),
        ],
        "confidence": [
            ["Confidence from", *tenths],
            ["Findings", *(str(n["of"]) for n in tenths.values())],
            ["Right", *(share("right", n) for n in tenths.values())],
        ],
    }
    blocks = {name: results.markdown(lines) for name, lines in tables.items()}
    precision = share("labelled", chip["findings"])
    blocks["chip"] += f"\n\nOf its findings, {precision} lie on a labelled mention."
    return blocks | {"shipped cmdd": accuracy(SHIPPED_CMDD, FINDINGS)}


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


def counters():
    recorded = stored("counters-sm90.json")
    return {
        "counters": results.counts(
            "for each token", {name: x["kernels"]["all"] for name, x in recorded.items()}
        ),
        "counters by kernel": results.counts("`hierarchical`", recorded["hierarchical"]["kernels"]),
    }


def is_gpu(machine):
    return not machine["hardware"].endswith("cores")


def headlines(machines, language):
    """Each line is a GPU's if one has measured it, and else a CPU's."""
    words = tomllib.loads(Path(__file__).with_name("headlines.toml").read_text("utf-8"))[language]
    lines = [words["header"]]
    for name, (suite, pattern) in HEADLINES.items():
        for machine in machines:
            rows = results.by_workload(row for row in machine["rows"] if row["suite"] == suite)
            found = [
                (m, own) for workload, own in rows.items() if (m := re.match(pattern, workload))
            ]
            if found and (name != "step" or is_gpu(machine)):
                (match, own), facts = found[0], {}
                ours, peer = own[results.OURS], results.fastest_peer(own)
                if peer:
                    facts = {"lead": peer["ms"] / ours["ms"], "peer_mib": peer["mib"]}
                elif "{lead" in words[name][1]:
                    continue
                if size := match.groupdict().get("size"):
                    facts |= {"size": size, "rate": 1000 * int(size.replace(",", "")) / ours["ms"]}
                facts |= {"mib": ours["mib"], "gib": (ours["mib"] or 0) / 1024}
                facts["source"] = words["generated" if "generated" in ours["workload"] else "real"]
                lines.append([*(text.format(**facts) for text in words[name]), machine["hardware"]])
                break
    for name, keys, published in (
        ("cmdd-default", ["term", "full"], MGT_PAPER),
        ("cantemist", ["ner", "norm"], SPAN_PAPER),
    ):
        own = [stored(f"accuracy/{name}.json")[key]["f1"] for key in keys]
        lines.append([*(text.format(*own, *published) for text in words[name]), ""])
    return results.markdown(lines)


def checked(language):
    """What `benchmarks.gpu` has run, on each GPU."""
    words = tomllib.loads(Path(__file__).with_name("headlines.toml").read_text("utf-8"))[language]
    runs = [stored(path.name) for path in sorted(results.FOLDER.glob("checks-*.json"))]
    lines = [
        words["ran"].format(run["hardware"], "; ".join(map(" ".join, run["stages"].items())))
        for run in runs
    ]
    return "\n".join(lines) or words["never ran"]


def plot(machines, suite, title, path):
    def sized_rows(machine):
        return [row for row in machine["rows"] if row["suite"] == suite and "size" in row]

    machine = max(machines, key=lambda machine: len(sized_rows(machine)))
    rows = sized_rows(machine)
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
    machines.sort(key=is_gpu, reverse=True)
    tables = {
        suite: speed(machines, suite) for suite in {r["suite"] for m in machines for r in m["rows"]}
    }
    tables |= {
        "cmdd": accuracy(CMDD, FINDINGS),
        "chunyu": accuracy(CHUNYU, FINDINGS),
        "cantemist": accuracy(CANTEMIST, MENTIONS),
        "chinese names": chinese_names(),
        "compile report": compile_report(),
        **counters(),
        **model_card(),
    }
    for language, suffix in (("en", ""), ("zh", " zh")):
        tables[f"headlines{suffix}"] = headlines(machines, language)
        tables[f"checked{suffix}"] = checked(language)
    for page in (
        *results.ROOT.glob("README*.md"),
        *DOCS.glob("*.md"),
        *results.ROOT.glob("mgt/pretrained/*.md"),
    ):
        text = re.sub(
            r"<!-- (?!end)([a-z ]+) -->\n.*?<!-- end -->",
            lambda marker: (
                f"<!-- {marker[1]} -->\n{tables.get(marker[1], UNMEASURED)}\n<!-- end -->"
            ),
            page.read_text("utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, "utf-8")
    plot(machines, "flat", "A FLAT layer, batch 10, forward and backward", DOCS / "flat.png")
    plot(machines, "training", "A training step on one dialogue", DOCS / "long-dialogue.png")


if __name__ == "__main__":
    main()
