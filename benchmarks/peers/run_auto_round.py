"""Quantize with auto-round: MODEL TOKENS OUT BITS GROUP_SIZE [alg_ext | awq]."""

import json
import sys

import torch
from auto_round import AutoRound, AWQConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

source, tokens, out, bits, group_size, *extras = sys.argv[1:]
with open(tokens) as lines:
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in lines]
method = {"iters": 200, "enable_alg_ext": "alg_ext" in extras}
if "awq" in extras:
    sizes = {"nsamples": len(rows), "seqlen": rows[0].shape[1], "batch_size": 1}
    method = {"alg_configs": [AWQConfig(apply_clip=True, **sizes), "rtn"]}
AutoRound(
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
    AutoTokenizer.from_pretrained(source),
    bits=int(bits),
    group_size=int(group_size),
    sym=True,
    dataset=rows,
    nsamples=len(rows),
    seqlen=rows[0].shape[1],
    batch_size=1,
    amp=False,
    device_map="cpu",
    **method,
).quantize_and_save(out, format="auto_round")
