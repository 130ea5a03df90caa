"""One process against two, each of one thread, on the reference workload.

python benchmarks/processes.py --wikitext DIR --work DIR [--algo NAME]
"""

import argparse
import json
import os
import shutil
from pathlib import Path

from harness import command, measure
from run import GROUP_SIZE, MODEL
from scoring import write_texts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--algo", default="gptq")
args = parser.parse_args()
work = args.work.resolve()
tokens = write_texts(MODEL, args.wikitext, work)
os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}

seconds = []
for count in (1, 2):
    shutil.rmtree(out := work / f"processes-{count}", ignore_errors=True)
    flags = f"--algo {args.algo} --report-samples 0"
    python, *words = command(work, "bitlathe", MODEL, tokens, out, (4, GROUP_SIZE), flags)
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
    ]
    seconds.append(measure([python, *launcher, *words], work / f"processes-{count}.log").seconds)
    phases = json.loads((out / "report.json").read_text())["seconds"]
    print(f"{count}: {seconds[-1]:.1f} s;", ", ".join(f"{k} {v:.1f}" for k, v in phases.items()))
print(f"Speed-up: {seconds[0] / seconds[1]:.2f}x")
