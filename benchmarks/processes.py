"""One process against two, each of one thread, on the reference workload.

python benchmarks/processes.py --wikitext DIR --work DIR [--algo NAME]
"""

import argparse
import os
import shutil
from pathlib import Path

from harness import command
from run import GROUP_SIZE, MODEL
from scoring import write_texts
from timing import Entry, take_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--algo", default="gptq")
args = parser.parse_args()
work = args.work.resolve()
tokens = write_texts(MODEL, args.wikitext, work)
os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}

entries = []
for count in (1, 2):
    shutil.rmtree(out := work / f"processes-{count}", ignore_errors=True)
    flags = f"--algo {args.algo} --report-samples 0"
    python, *words = command(work, "bitlathe", MODEL, tokens, out, (4, GROUP_SIZE), flags)
    launcher = f"-m torch.distributed.run --nproc-per-node={count} --master-addr=127.0.0.1"
    launcher += f" --master-port={29500 + count}"
    entries.append(Entry([python, *launcher.split(), *words], out.with_suffix(".log"), 150 / count))
seconds = {entry.log.stem: cost.seconds for entry, cost in take_turns(entries)}
print(seconds, f"Speed-up: {seconds['processes-1'] / seconds['processes-2']:.2f}x")
