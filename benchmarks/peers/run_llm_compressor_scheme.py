"""Quantize to a named scheme with llm-compressor: MODEL TOKENS OUT SCHEME RECIPE.

RECIPE joins words with `+`: `rtn`, `gptq` or `autoround`; `smoothquant`; a weight observer's name.
`data_free` is its path that never loads the model.
"""

import json
import sys

source, tokens, out, scheme, recipe = sys.argv[1:]
if recipe == "data_free":
    from llmcompressor import model_free_ptq

    model_free_ptq(source, out, scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    sys.exit()

import torch  # noqa: E402
from compressed_tensors.quantization import preset_name_to_scheme  # noqa: E402
from datasets import Dataset  # noqa: E402
from llmcompressor import oneshot  # noqa: E402
from llmcompressor.modifiers.gptq import GPTQModifier  # noqa: E402
from llmcompressor.modifiers.quantization import QuantizationModifier  # noqa: E402
from llmcompressor.modifiers.transform import SmoothQuantModifier  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

algorithm, *extras = recipe.split("+")
group, modifiers = preset_name_to_scheme(scheme, ["Linear"]), []
for extra in extras:
    if extra == "smoothquant":
        modifiers.append(SmoothQuantModifier(smoothing_strength=0.8))  # as in its W8A8 example
    else:
        group.weights.observer = extra
settings = {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
if algorithm == "autoround":
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    settings = {"scheme": scheme, "targets": "Linear", "ignore": ["lm_head"]}
    modifiers.append(AutoRoundModifier(**settings, batch_size=1, enable_torch_compile=False))
else:
    modifiers.append({"gptq": GPTQModifier, "rtn": QuantizationModifier}[algorithm](**settings))

with open(tokens) as lines:
    rows = [json.loads(line)["input_ids"] for line in lines]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(source)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
    recipe=modifiers,
    num_calibration_samples=len(rows),
    max_seq_length=len(rows[0]),
)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
