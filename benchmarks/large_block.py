"""One block of Llama-3-8B's shape with random weights, beside llm-compressor.

python benchmarks/large_block.py --work DIR
"""

import argparse
import shutil
from pathlib import Path

from harness import command, measure
from synthetic import write_model, write_tokens

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
work = parser.parse_args().work.resolve()

model = write_model(work / "large-block", blocks=1, hidden=4096, inner=14336)
tokens = write_tokens(work / "large-block.jsonl", 8, 512)
# Random weights have no quality to report.
for tool, extra in [("bitlathe", "--algo gptq --report-samples 0"), ("llm-compressor", "")]:
    shutil.rmtree(out := work / "large-block-out", ignore_errors=True)
    cost = measure(
        command(work, tool, model, tokens, out, (4, 128), extra), work / "large-block.log"
    )
    print(f"{tool} {extra}: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB", flush=True)
