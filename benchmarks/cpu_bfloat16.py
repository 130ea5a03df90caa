"""The default algorithm with and without a CPU's bfloat16, taking turns.

python benchmarks/cpu_bfloat16.py MODEL --wikitext DIR --work DIR [--former PYTHON]

`--former` adds a run by the release that is installed for that Python.
"""

import argparse
import sys
from pathlib import Path

from scoring import TEXTS, write_texts
from timing import Entry, take_turns

import bitlathe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--former", type=Path)
parser.add_argument("--nsamples", type=int, default=16)
parser.add_argument("--bits", type=int, default=4)
args = parser.parse_args()
work = args.work.resolve() / Path(args.model).name
tokens = write_texts(args.model, args.wikitext, work)

command = ["-m", "bitlathe", "quantize", args.model, "--dataset", tokens, "--overwrite"]
command += ["--nsamples", args.nsamples, "--seqlen", 512, "--disable", "report", "--device", "cpu"]
command += ["--bits", args.bits]
runs = {
    name: ["env", f"BITLATHE_CPU_BFLOAT16={allowed}", sys.executable, *command, "--blend", 0]
    for name, allowed in (("float32", 0), ("bfloat16", 1))
}
if args.former:
    runs["former"] = [args.former.absolute(), *command]
entries = [
    Entry([*map(str, words), "-o", name], work / f"{name}.log", 300) for name, words in runs.items()
]
costs = {entry.log.stem: cost for entry, cost in take_turns(entries)}
outputs = [work / name for name in runs]
scores = [bitlathe.compare(outputs, dataset=work / f"{text}.jsonl", nsamples=8) for text in TEXTS]
for name, *qualities in zip(runs, *scores, strict=True):
    figures = [f"{costs[name].seconds:.0f}", f"{costs[name].peak_mb:.0f}"]
    figures += [f"{quality.kl_divergence:.4f}" for quality in qualities]
    print("|", " | ".join([name, *figures]), "|")
