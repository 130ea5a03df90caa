"""What `--blend` costs on the user's own kind of text, and what it gains on others.

python benchmarks/blend.py --wikitext DIR --work DIR [--model MODEL]
"""

import argparse
import inspect
import shutil
from pathlib import Path
from statistics import mean

from harness import technical_text, write_windows
from scoring import Scorer

import bitlathe

ROWS, SCORED_ROWS, UNUSED_ROWS = 16, 4, 8
BLENDS = 0, 0.25, 0.5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
args = parser.parse_args()
work = args.work.resolve() / "blend"
work.mkdir(parents=True, exist_ok=True)

domains = {
    "WikiText-2": (args.wikitext / "wikitext2-valid.txt").read_text(),
    "Technical text": technical_text(),
    "Python code": "".join(map(inspect.getsource, (argparse, inspect, shutil))),
}
for name, text in domains.items():
    path = write_windows(work / f"{name}.jsonl", args.model, text, 3 * ROWS)
    # The first rows are what the other benchmarks report on.
    rows = path.read_text().splitlines(keepends=True)[UNUSED_ROWS:]
    (work / f"{name}-calibration.jsonl").write_text("".join(rows[:ROWS]))
    path.write_text("".join(rows[-SCORED_ROWS:]))

scorer = Scorer(args.model, work, domains)
for name in domains:
    cells = []
    for blend in BLENDS:
        data = {"dataset": work / f"{name}-calibration.jsonl", "nsamples": ROWS, "blend": blend}
        options = {"overwrite": True, "quiet": True, "disable": "report"}
        scores = scorer.score(bitlathe.quantize(args.model, work / "out", **data, **options).output)
        cells.append(f"{scores.pop(name):.4f} / {mean(scores.values()):.4f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
