"""Our AWQ against auto-round's, each at its defaults, at 4 bits in groups of 64.

python benchmarks/awq.py --wikitext DIR --work DIR [--nsamples N]
"""

import argparse
import shutil
from pathlib import Path

from harness import command, write_windows
from scoring import Scorer, write_texts
from timing import Entry, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOOLS = {"bitlathe": "--algo awq", "auto-round": "awq"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--nsamples", type=int, default=8)
args = parser.parse_args()
work = args.work.resolve()
write_texts(MODEL, args.wikitext, work)
valid = (args.wikitext / "wikitext2-valid.txt").read_text()
tokens = write_windows(work / "awq-calibration.jsonl", MODEL, valid, args.nsamples)

entries = []
for tool, extra in TOOLS.items():
    shutil.rmtree(output := work / f"awq-{tool}", ignore_errors=True)
    words = command(work, tool, MODEL, tokens, output, (4, 64), extra)
    entries.append(Entry(words, output.with_suffix(".log")))
costs = list(take_turns(entries))

scorer = Scorer(MODEL, work)
for entry, cost in costs:
    (config,) = entry.log.with_suffix("").glob("**/config.json")
    scores = " | ".join(f"{kl:.4f}" for kl in scorer.score(config.parent).values())
    print(f"| {entry.log.stem} | {cost.seconds:.0f} | {cost.peak_mb:.0f} | {scores} |")
