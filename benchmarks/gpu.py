"""Every tool on Llama-3-8B's shape with random weights, on a GPU. It downloads only packages.

    python benchmarks/gpu.py --work DIR [--blocks N] [--only ROW ...]

The whole model takes 16 GB of disk, and each result 6 GB more. Finished rows are kept.
Random weights show time and memory. Their KL shows only that a result is sound.
"""

import argparse
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

os.environ.setdefault("BENCHMARK_DEVICE", "cuda")

import torch
from harness import DEVICE, command
from synthetic import write_model, write_tokens
from timing import measure

import bitlathe

ROWS = {
    "lathe": ("bitlathe", "--report-samples 0"),
    "gptq": ("bitlathe", "--algo gptq --report-samples 0"),
    "autoround": ("bitlathe", "--algo autoround --report-samples 0"),
    "auto-round": ("auto-round", ""),
    "llm-compressor": ("llm-compressor", ""),
    "gptqmodel": ("gptqmodel", ""),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
for name, default in {"blocks": 32, "width": 4096, "nsamples": 128, "seqlen": 2048}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
if DEVICE == "cuda" and not torch.cuda.is_available():
    raise SystemExit("This torch finds no CUDA device.")
work = args.work.resolve()
own = work / f"{DEVICE}-{args.blocks}x{args.width}-{args.nsamples}x{args.seqlen}"
vocabulary = 128_256 * args.width // 4096
model = write_model(own / "model", args.blocks, args.width, args.width * 7 // 2, vocabulary)
tokens = write_tokens(own / "tokens.jsonl", args.nsamples, args.seqlen)
unseen = torch.randint(4096, (4, 128), generator=torch.Generator().manual_seed(1))

print("| Tool | Time (s) | Peak RAM (MB) | KL |\n|---|---|---|---|")
for row in args.only:
    (tool, extra), out, kept = ROWS[row], own / row, own / f"{row}.json"
    if not kept.exists():
        shutil.rmtree(out, ignore_errors=True)
        cost = measure(command(work, tool, model, tokens, out, (4, 128), extra), own / f"{row}.log")
        (config,) = out.glob("**/config.json")
        quality = bitlathe.evaluate(config.parent, source=model, dataset=unseen, seqlen=128)
        kept.write_text(json.dumps(asdict(cost) | {"kl": quality.kl_divergence}))
    figures = json.loads(kept.read_text())
    print("| {} | {seconds:.0f} | {peak_mb:.0f} | {kl:.4f} |".format(row, **figures), flush=True)
