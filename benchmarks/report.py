"""Score every finished row the same way, then write results.md and results.png: MODEL WORK."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from scoring import TEXTS, Scorer

# (ours, the peers whose best figure counts)
PAIRS = [
    ("default 4", ["auto-round 4"]),
    ("best 4", ["auto-round 4"]),
    ("best 3", ["auto-round 3"]),
    ("best 2", ["auto-round alg_ext 2"]),
    ("lathe 4", ["auto-round 4"]),
    ("lathe 3", ["auto-round 3"]),
    ("autoround 4", ["auto-round 4"]),
    ("autoround warm 4", ["auto-round alg_ext 4"]),
    ("autoround warm 2", ["auto-round alg_ext 2"]),
    ("gptq 4", ["llm-compressor 4", "GPTQModel 4"]),
    ("gptq minmax 4", ["llm-compressor 4"]),
]
# In points, for the labels that would overlap.
LABEL_SHIFTS = {
    "autoround 4": (-45, -3),
    "autoround warm 4": (60, -3),
    "auto-round alg_ext 4": (8, -13),
    "gptq 4": (0, -14),
    "lathe 4": (38, -3),
    "default 4": (-42, -3),
    "best 4": (-35, -3),
}


def score(model, work):
    scorer, rows = None, {}
    for path in sorted(work.glob("rows/*/cost.json")):
        row = json.loads(path.read_text())
        if "wikitext" not in row:
            scorer = scorer or Scorer(model, work)
            (config,) = path.parent.glob("out/**/config.json")
            path.write_text(json.dumps(row := row | scorer.score(config.parent)))
        rows[row["name"]] = row
    return rows


def label(row):
    name = row["name"].rpartition(" ")[0]
    return f"bitlathe {name}" if row["tool"] == "bitlathe" else name


def tables(rows):
    lines = [
        "| Tool | Bits | Time (s) | Peak (MB) | KL, WikiText-2 | KL, technical |",
        "|---" * 6 + "|",
    ]
    for row in sorted(rows.values(), key=lambda row: (-row["bits"], row["wikitext"])):
        figures = "{seconds:.0f} | {peak_mb:.0f} | {wikitext:.4f} | {technical:.4f}".format(**row)
        lines.append(f"| {label(row)} | {row['bits']} | {figures} |")
    lines += [
        "",
        "| Ours | Bits | Against | Time | Peak | KL, WikiText-2 | KL, technical |",
        "|---" * 7 + "|",
    ]
    for ours, peers in PAIRS:
        if all(name in rows for name in (ours, *peers)):
            ratios = (
                rows[ours][key] / min(rows[peer][key] for peer in peers)
                for key in ("seconds", "peak_mb", *TEXTS)
            )
            cells = [
                label(rows[ours]),
                rows[ours]["bits"],
                " or ".join(label(rows[p]) for p in peers),
            ]
            cells += [f"{ratio:.2f}x" for ratio in ratios]
            lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines) + "\n"


def plot(rows, path):
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for panel, (text, title) in zip(panels, TEXTS.items(), strict=True):
        for row in (row for row in rows.values() if row["bits"] == 4):
            ours = row["tool"] == "bitlathe"
            colour, point = "#0b62c4" if ours else "#6b6b6b", (row["seconds"], row[text])
            panel.scatter(*point, color=colour, marker="o" if ours else "s")
            shift = LABEL_SHIFTS.get(row["name"], (0, 7))
            offset = {"xytext": shift, "textcoords": "offset points"}
            panel.annotate(label(row), point, color=colour, ha="center", fontsize=8, **offset)
        panel.set(xscale="log", yscale="log", title=title, xlabel="Seconds, whole process")
        panel.margins(0.2, 0.15)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(plt.LogLocator(subs=(1, 2, 3, 5)))
            axis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("KL divergence from the source")
    figure.suptitle("SmolLM2-135M at 4 bits: lower and further left is better")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    scored = score(sys.argv[1], folder)
    (folder / "results.md").write_text(tables(scored))
    plot(scored, folder / "results.png")
    print(tables(scored))
