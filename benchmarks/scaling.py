"""How time and peak memory grow with depth, samples and size, beside the plan's estimate.

python benchmarks/scaling.py --work DIR [--only CASE ...]
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from harness import environment
from synthetic import write_model, write_tokens
from timing import measure

SMALL = {"hidden": 512, "inner": 1536}
# name: (model, (sequences, length), flags)
CASES = {
    "4-blocks": ({**SMALL, "blocks": 4}, (16, 256), "--algo gptq"),
    "40-blocks": ({**SMALL, "blocks": 40}, (16, 256), "--algo gptq"),
    "160-samples": ({**SMALL, "blocks": 4}, (160, 256), "--algo gptq"),
    "160-samples-spilled": ({**SMALL, "blocks": 4}, (160, 256), "--algo gptq --max-memory 60MB"),
    "lathe": ({**SMALL, "blocks": 4}, (32, 256), "--algo lathe"),
    "autoround": ({**SMALL, "blocks": 4}, (16, 256), "--algo autoround --iters 10"),
    "large-vocabulary": ({**SMALL, "blocks": 4, "vocabulary": 262144}, (16, 256), "--algo gptq"),
    "8-GB": ({"hidden": 2048, "inner": 4096, "blocks": 113}, (2, 256), "--algo gptq"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
args = parser.parse_args()
work = args.work.resolve()
bitlathe = [str(environment(work, "bitlathe")), "-m", "bitlathe"]

print("| Case | Source (MB) | Time (s) | Peak (MB) | Estimate / peak |\n" + "|---" * 5 + "|")
for name in args.only:
    shape, (count, length), flags = CASES[name]
    model = write_model(work / "-".join(map(str, ["llama", *shape.values()])), **shape)
    tokens = write_tokens(work / "scaling.jsonl", count, length)
    words = [
        model,
        *flags.split(),
        f"--dataset={tokens}",
        "--blend=0",
        f"--nsamples={count}",
        f"--seqlen={length}",
    ]
    words += ["--device=cpu", "--report-samples=0"]
    plan = json.loads(subprocess.check_output([*bitlathe, "plan", "--json", *words]))
    shutil.rmtree(out := work / "scaling-out", ignore_errors=True)
    cost = measure([*bitlathe, "quantize", "-o", str(out), *words], work / f"scaling-{name}.log")
    figures = f"{plan['source_bytes'] / 1e6:.0f} | {cost.seconds:.1f} | {cost.peak_mb:.0f}"
    print(f"| {name} | {figures} | {plan['peak_memory'] / 2**20 / cost.peak_mb:.2f} |", flush=True)
