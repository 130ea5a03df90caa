"""Quantize with auto-round: MODEL TOKENS OUT BITS GROUP_SIZE [alg_ext | awq]."""

import json
import sys

import torch
from auto_round import AutoRound, AWQConfig
from settings import DEVICE, DTYPE, ON_CPU
from transformers import AutoModelForCausalLM, AutoTokenizer

source, tokens, out, bits, group_size, *extras = sys.argv[1:]
with open(tokens) as lines:
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in lines]
method = {"iters": 200, "enable_alg_ext": "alg_ext" in extras}
if "awq" in extras:
    sizes = {"nsamples": len(rows), "seqlen": rows[0].shape[1], "batch_size": 1}
    method = {"alg_configs": [AWQConfig(**sizes), "rtn"]}
AutoRound(
    AutoModelForCausalLM.from_pretrained(source, dtype=DTYPE),
    AutoTokenizer.from_pretrained(source),
    bits=int(bits),
    group_size=int(group_size),
    sym=True,
    dataset=rows,
    nsamples=len(rows),
    seqlen=rows[0].shape[1],
    batch_size=1 if ON_CPU else 8,
    amp=not ON_CPU,
    device_map=DEVICE,
    **method,
).quantize_and_save(out, format="auto_round")
