"""KL against size: budgets, uniform schemes, and the allocation of auto-round's AutoScheme.

python benchmarks/budget.py --wikitext DIR --work DIR [--algo NAME] [--only POINT ...]
"""

import argparse
import json
import pickle
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
from harness import HERE, environment
from run import MODEL
from scoring import TEXTS, Scorer, write_texts

import bitlathe
from bitlathe.hooks import hookimpl
from bitlathe_fisher._allocator import Fisher

UNIFORM = ["3/64", "4/64", "4/32", "5/64", "6/64"]
BUDGETS = ["4.5", "3", "3.5", "4", "5", "6"]
POINTS = [*(f"uniform {s}" for s in UNIFORM), *(f"budget {b}" for b in BUDGETS), "AutoScheme 4.5"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--algo", default="lathe")
parser.add_argument("--only", nargs="+", choices=POINTS, default=POINTS, metavar="POINT")
args = parser.parse_args()
work = args.work.resolve()
tokens = write_texts(MODEL, args.wikitext, work)
table = work / f"budget-{args.algo}.json"
measured = table.with_suffix(".pickle")


class Keeper:
    """The measurements do not depend on the budget, so they are taken once."""

    @hookimpl(tryfirst=True)
    def bitlathe_allocate(self, choices, losses):
        measured.write_bytes(pickle.dumps((choices, losses)))


def options_for(kind, setting):
    if kind == "uniform":
        return dict(zip(("bits", "group_size"), setting.split("/"), strict=True))
    if kind == "AutoScheme":
        if not (path := work / f"autoscheme-{setting}.json").exists():
            words = [HERE / "peers/run_auto_scheme.py", MODEL, tokens, path, setting]
            subprocess.run([environment(work, "auto-round"), *words], check=True, cwd=work)
        chosen = json.loads(path.read_text())
    elif not measured.exists():
        return {"target_bits": setting, "dataset": tokens, "blend": 0, "listeners": [Keeper()]}
    else:
        choices, losses = pickle.loads(measured.read_bytes())
        weights = sum(spec.size for spec, _ in bitlathe.plan(MODEL).quantized)
        schemes = Fisher(None).bitlathe_allocate(choices, losses, int(float(setting) * weights / 8))
        pairs = zip(choices, schemes, strict=True)
        chosen = {name: (s.bits, s.group_size) for choice, s in pairs for name in choice.layers}
    return {"layer": [f"{name}:bits={b},group_size={g}" for name, (b, g) in chosen.items()]}


rows, scorer = json.loads(table.read_text()) if table.exists() else {}, Scorer(MODEL, work)
for point in (point for point in args.only if point not in rows):
    options = {"algo": args.algo, "observer": "mse", "format": "compressed_tensors"}
    options |= {} if args.algo == "rtn" else {"dataset": tokens, "blend": 0}
    options |= options_for(*point.split())
    output = work / f"budget-{args.algo}-out"
    result = bitlathe.quantize(
        MODEL, output, overwrite=True, quiet=True, disable="report", **options
    )
    rows[point] = {"bits": result.plan.bits_per_weight, **scorer.score(output)}
    table.write_text(json.dumps(rows))

figure, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
styles = {"uniform": "s--", "budget": "o-", "AutoScheme": "D"}
ordered = sorted(rows.items(), key=lambda row: row[1]["bits"])
for panel, (text, title) in zip(panels, TEXTS.items(), strict=True):
    for kind, style in styles.items():
        own = [row for point, row in ordered if point.startswith(kind)]
        panel.plot([row["bits"] for row in own], [row[text] for row in own], style, label=kind)
    panel.set(yscale="log", title=title, xlabel="Bits per weight, with scales")
    panel.grid(alpha=0.25)
panels[0].set_ylabel("KL divergence from the source")
panels[0].legend()
figure.savefig(table.with_suffix(".png"), dpi=110)
for point, row in ordered:
    print(f"| {point} | {{bits:.2f}} | {{wikitext:.4f}} | {{technical:.4f}} |".format(**row))
