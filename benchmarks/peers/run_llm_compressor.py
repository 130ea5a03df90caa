"""Quantize with llm-compressor's GPTQ at its defaults: MODEL TOKENS OUT BITS GROUP_SIZE."""

import json
import sys

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from settings import DTYPE
from transformers import AutoModelForCausalLM, AutoTokenizer

source, tokens, out, bits, group_size = sys.argv[1:]
with open(tokens) as lines:
    rows = [json.loads(line)["input_ids"] for line in lines]
weights = {"num_bits": int(bits), "group_size": int(group_size), "strategy": "group"}
model = AutoModelForCausalLM.from_pretrained(source, dtype=DTYPE)
tokenizer = AutoTokenizer.from_pretrained(source)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
    recipe=GPTQModifier(
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    ),
    num_calibration_samples=len(rows),
    max_seq_length=len(rows[0]),
)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
