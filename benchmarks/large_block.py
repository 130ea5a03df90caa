"""One block of Llama-3-8B's shape with random weights, beside llm-compressor.

python benchmarks/large_block.py --work DIR
"""

import argparse
import shutil
from pathlib import Path

from harness import command
from synthetic import write_model, write_tokens
from timing import Entry, take_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
work = parser.parse_args().work.resolve()

model = write_model(work / "large-block", blocks=1, hidden=4096, inner=14336)
tokens = write_tokens(work / "large-block.jsonl", 8, 512)
entries = []
# Random weights have no quality to report.
for tool, extra, seconds in [
    ("bitlathe", "--algo gptq --report-samples 0", 90),
    ("llm-compressor", "", 240),
]:
    shutil.rmtree(out := work / f"large-block-{tool}", ignore_errors=True)
    words = command(work, tool, model, tokens, out, (4, 128), extra)
    entries.append(Entry(words, out.with_suffix(".log"), seconds))
for entry, cost in take_turns(entries):
    print(f"{entry.log.stem}: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB", flush=True)
