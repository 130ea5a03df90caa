"""Algorithms at their defaults on any model, scored on 4 x 512 tokens of each text.

python benchmarks/other_models.py MODEL --wikitext DIR --work DIR [--runs ALGO[:corpus] ...]

A run calibrates on WikiText-2's validation split, or with `:corpus` on the built-in corpus.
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
args = parser.parse_args()
work = args.work.resolve() / Path(args.model).name
tokens = write_texts(args.model, args.wikitext, work)

outputs = [work / run.replace(":", "-") for run in args.runs]
for run, output in zip(args.runs, outputs, strict=True):
    algo, _, corpus = run.partition(":")
    data = {"dataset": None if corpus else tokens, "nsamples": args.nsamples}
    if not (output / "config.json").exists():
        options = {} if algo == "rtn" else data
        bitlathe.quantize(args.model, output, algo=algo, disable="report", **options)
scores = [bitlathe.compare(outputs, dataset=work / f"{t}.jsonl", nsamples=4) for t in TEXTS]
for run, *qualities in zip(args.runs, *scores, strict=True):
    print(f"| {args.model} | {run} |", *(f"{q.kl_divergence:.4f} |" for q in qualities))
