"""Quantize with GPTQModel at its defaults: MODEL TOKENS OUT BITS GROUP_SIZE."""

import json
import sys

from gptqmodel import GPTQModel, QuantizeConfig
from settings import DEVICE, DTYPE

source, tokens, out, bits, group_size = sys.argv[1:]
with open(tokens) as lines:
    rows = [json.loads(line)["input_ids"] for line in lines]
config = QuantizeConfig(bits=int(bits), group_size=int(group_size), sym=True, device=DEVICE)
model = GPTQModel.load(source, config, dtype=DTYPE)
model.quantize([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows], batch_size=1)
model.save(out)
