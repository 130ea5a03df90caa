"""Algorithms at their defaults on any model, scored on 4 x 512 tokens of each text.

python benchmarks/other_models.py MODEL --wikitext DIR --work DIR [--runs RUN ...] [--bits N]

A run is an algorithm, which calibrates on WikiText-2's validation split alone. After it, `:corpus`
takes the built-in corpus instead, `:blend` the default mix of the two, and `:best` --effort best.
"""

import argparse
from pathlib import Path

from scoring import TEXTS, write_texts

import bitlathe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--runs", nargs="+", default=["gptq", "lathe"])
parser.add_argument("--nsamples", type=int, default=32)
parser.add_argument("--bits", type=int, default=4)
args = parser.parse_args()
work = args.work.resolve() / Path(args.model).name
tokens = write_texts(args.model, args.wikitext, work)

variants = {
    "": {"blend": 0},
    "corpus": {"dataset": None},
    "blend": {},
    "best": {"effort": "best", "nsamples": 2 * args.nsamples},
}
outputs = [work / f"{run.replace(':', '-')}-{args.bits}" for run in args.runs]
for run, output in zip(args.runs, outputs, strict=True):
    algo, _, variant = run.partition(":")
    options = {} if algo == "rtn" else {"dataset": tokens, "nsamples": args.nsamples}
    options |= {} if algo == "rtn" else variants[variant]
    if not (output / "config.json").exists():
        options |= {"algo": algo, "bits": args.bits, "disable": "report"}
        bitlathe.quantize(args.model, output, **options)
scores = [bitlathe.compare(outputs, dataset=work / f"{t}.jsonl", nsamples=4) for t in TEXTS]
for run, *qualities in zip(args.runs, *scores, strict=True):
    print(f"| {args.model} | {run} |", *(f"{q.kl_divergence:.4f} |" for q in qualities))
