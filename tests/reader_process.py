"""Load checkpoints through transformers and another project's library, on request.

Its arguments are the packages that a usage line says to install. It can import only those, torch,
transformers and what they require, and so nothing of bitlathe. Readers patch transformers as they
load, so each load is a fork.
"""

import importlib
import json
import os
import sys
import traceback
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = sys.argv[1:]
SLOW_IMPORTS = {
    "auto-round": "auto_round.inference.convert_model",
    "compressed-tensors": "compressed_tensors",
}


def installed_with(packages):
    """The distributions that `pip install` leaves in an empty environment."""
    found, waiting = set(), [(name, "") for name in packages]
    while waiting:
        name, extra = entry = waiting.pop()
        if entry in found:
            continue
        found.add(entry)
        for needed in map(Requirement, metadata.requires(name) or []):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                waiting += [(needed.name, option) for option in ("", *needed.extras)]
    return {canonicalize_name(name) for name, _ in found}


def hide_other_packages():
    allowed = installed_with(["torch", "transformers", *PACKAGES])
    # setuptools brings its own copies of some packages, and imports them by their plain names.
    vendored = metadata.distribution("setuptools").locate_file("setuptools/_vendor")
    for module, owners in metadata.packages_distributions().items():
        if allowed.isdisjoint(map(canonicalize_name, owners)) and not (vendored / module).exists():
            sys.modules.setdefault(module, None)


def load(request):
    import torch
    import transformers

    class Names(dict):
        def __missing__(self, name):
            return getattr(transformers, name)

    # Memory that nothing fills then holds NaN, and not zeros that may pass unseen.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    call = request["call"].replace("device_map=", "output_loading_info=True, device_map=")
    call, cast, _ = call.partition(".to(torch.float32)")
    model, info = eval(call, {}, Names())
    if info["missing_keys"]:
        return {"missing_keys": sorted(info["missing_keys"])}
    model = model.to(torch.float32) if cast else model
    inputs = {name: torch.tensor(values) for name, values in request["inputs"].items()}
    inputs = {n: t.to(model.dtype) if t.is_floating_point() else t for n, t in inputs.items()}
    inputs["use_cache"] = False
    with torch.no_grad():
        logits = model(**inputs)[0]
        if "dtype='bfloat16'" in call and "compressed-tensors" in PACKAGES:
            # Rounded activations magnify any difference, so 16-bit arithmetic would hide a fault.
            model, _ = eval(call.replace("'bfloat16'", "'float32'"), {}, Names())
            model.hf_quantizer.compressor.decompress_model(model)
            logits = torch.nn.Module.float(model)(**inputs)[0]
    return {"logits": logits.float().tolist(), "missing_keys": []}


def answer(request):
    try:
        reply = load(request)
    except Exception:
        reply = {"error": traceback.format_exc()}
    with open(request["reply"], "w") as file:
        json.dump(reply, file)


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # auto-round reads its AWQ packing only with GPTQModel's kernels, so one reader needs both.
    sys.path += filter(None, [os.environ["EXTRA_SITE"]])
    hide_other_packages()
    # Imported once, before the forks.
    if "gptqmodel" in PACKAGES:
        importlib.import_module("gptqmodel")
    else:
        importlib.import_module(SLOW_IMPORTS[PACKAGES[0]])
    importlib.import_module("transformers.models.auto.modeling_auto")
    importlib.import_module("transformers.models.llama.modeling_llama")
    for line in sys.stdin:
        # GPTQModel starts threads on import, which a fork would lose. It patches nothing.
        if "gptqmodel" in PACKAGES:
            answer(json.loads(line))
        elif os.fork() == 0:
            answer(json.loads(line))
            os._exit(0)
        else:
            os.wait()
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    main()
