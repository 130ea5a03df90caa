"""Load checkpoints through transformers and another project's library, on request.

It imports nothing of bitlathe. Readers patch transformers as they load, so each load is a fork.
"""

import importlib
import json
import os
import sys
import traceback

# auto-round reads its AWQ packing only with GPTQModel's kernels, so one reader needs both.
sys.path += filter(None, [os.environ["EXTRA_SITE"]])

import torch
import transformers as tf


def load(request):
    folder, extra = request["folder"], {}
    if request["as_auto_round"]:
        extra["quantization_config"] = tf.AutoRoundConfig()
    has_tower = hasattr(tf.AutoConfig.from_pretrained(folder), "vision_config")
    auto = tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, device_map="cpu", output_loading_info=True, **extra)
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(request["input_ids"]), use_cache=False).logits.float()
    keys = {name: sorted(map(str, info[name])) for name in ("missing_keys", "unexpected_keys")}
    return {"logits": logits, **keys}


def answer(request):
    try:
        reply = load(request)
    except Exception:
        reply = {"error": traceback.format_exc()}
    torch.save(reply, request["reply"])


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    tf.AutoModelForCausalLM, tf.LlamaForCausalLM  # noqa: B018 - imported once, before the forks
    for line in sys.stdin:
        # GPTQModel starts threads on import, which a fork would lose. It patches nothing.
        if "gptqmodel" in sys.argv:
            answer(json.loads(line))
        elif os.fork() == 0:
            answer(json.loads(line))
            os._exit(0)
        else:
            os.wait()
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    main()
