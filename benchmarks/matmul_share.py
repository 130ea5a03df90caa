"""The share of this CPU's matrix-product peak that the finished gptq and lathe rows reached.

python benchmarks/matmul_share.py WORK
"""

import json
import sys
import timeit
from functools import partial
from pathlib import Path

import torch
from run import MODEL
from transformers import AutoConfig

from bitlathe.contracts import product

square = torch.randn(2048, 2048)
peaks = {}
for route, multiply in {"torch": torch.mm, "bitlathe": product}.items():
    fastest = min(timeit.repeat(partial(multiply, square, square), number=1, repeat=12))
    peaks[route] = 2 * 2048**3 / fastest / 1e9
    print(f"float32 peak through {route}: {peaks[route]:.0f} GFLOP/s")

# Multiply-adds per token and block that the mathematics needs, with triangles counted as halves.
config = AutoConfig.from_pretrained(MODEL)
hidden, inner = config.hidden_size, config.intermediate_size
shared = config.num_key_value_heads * config.head_dim
forward = 2 * hidden * (hidden + shared) + 3 * hidden * inner + 512 * hidden
hessians = (3 * hidden**2 + inner**2) / 2
drifts = 4 * hidden**2 + 2 * hidden * inner
for name, work in {"gptq": forward + hessians, "lathe": 2 * forward + hessians + drifts}.items():
    seconds = json.loads((Path(sys.argv[1]) / f"rows/{name}-4/cost.json").read_text())["seconds"]
    rate = 2 * work * 32 * 512 * config.num_hidden_layers / seconds / 1e9
    share = rate / max(peaks.values())
    print(f"{name}: {rate:.0f} GFLOP/s over the whole process, {share:.0%} of the peak")
