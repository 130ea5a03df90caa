"""Write the schemes that auto-round's AutoScheme chooses: MODEL TOKENS OUT.json BITS."""

import json
import sys

import torch
from auto_round import AutoRound, AutoScheme
from auto_round.schemes import QuantizationScheme
from transformers import AutoModelForCausalLM, AutoTokenizer

source, tokens, out, bits = sys.argv[1:]
tokenizer, texts = AutoTokenizer.from_pretrained(source), f"{out}.texts.json"
# AutoScheme reads text files only. It takes its default of 16 x 256 tokens from these.
with open(tokens) as lines, open(texts, "w") as file:
    json.dump([tokenizer.decode(json.loads(line)["input_ids"]) for line in lines], file)
scheme = AutoScheme(
    avg_bits=float(bits),
    options=[QuantizationScheme(bits=width, group_size=64, sym=True) for width in (3, 4, 5, 6)],
    shared_layers=[["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]],
    low_gpu_mem_usage=False,
)
tuner = AutoRound(
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
    tokenizer,
    scheme=scheme,
    iters=0,
    disable_opt_rtn=True,
    dataset=texts,
    batch_size=1,
    amp=False,
    device_map="cpu",
)
tuner.post_init()
chosen = {k: (v["bits"], v["group_size"]) for k, v in tuner.layer_config.items() if v["bits"] < 16}
with open(out, "w") as file:
    json.dump(chosen, file)
