"""What the plan says vLLM and SGLang load, their own model classes and loaders take whole.

Their wheels are downloaded and unpacked, not installed. No kernel runs: see server_process.py.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from itertools import product

import pytest
import sweep
import tiny
import torch
from configs import modifier
from outputs import edit_json, tensors
from readers import ROOT
from server_code import SERVERS, unpacked

import bitlathe
from bitlathe.errors import RecipeError
from bitlathe_compressed_tensors._servers import SGLANG_READS_CACHE_SCALES, VLLM_PACKS_EMBEDDINGS
from bitlathe_compressed_tensors._types import PRESETS

pytestmark = pytest.mark.long
FORMATS = ["auto_round", "auto_gptq", "auto_awq", "compressed_tensors"]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "moe_intermediate_size": 256, "vocab_size": 320}
DENSE = ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_5_text"]
ROUTED = ["mixtral", "qwen3_moe", "granitemoe"]
MLP = r"re:layers\.1\.(mlp|block_sparse_moe)\."
FOR_ALL = {
    "flat": {},
    "mixed groups": {"layer": ["layers.0:group_size=32"]},
    "mixed bits": {"layer": [f"{MLP}:bits=8", "layers.0:bits=8,group_size=64"]},
    "float mlp": {"ignore": MLP},
    "float block": {"ignore": "layers.0"},
}
FOR_TWO = {
    "2 bits": {"bits": 2},
    "3 bits": {"bits": 3},
    "8 bits": {"bits": 8},
    "asymmetric": {"asym": True},
    "whole rows": {"group_size": -1},
    "head": {"lm_head": True},
}
DATA = {"dataset": tiny.token_rows(2), "seqlen": 48}
FLOAT_CASES = {
    **{name: {"scheme": name} for name in PRESETS},
    "NVFP4 and FP8": {"scheme": "NVFP4", "layer": "self_attn:scheme=FP8_DYNAMIC"},
    "FP8 and NVFP4": {"scheme": "FP8_DYNAMIC", "layer": f"{MLP}:scheme=NVFP4A16"},
    "cache": {"scheme": "FP8_DYNAMIC", "kv_cache": "fp8"},
    "embeddings": {"embedding_bits": 8},
}
CASES = {
    f"{family} {format} {name}": (family, {"format": format, **options})
    for families, formats, cases in [
        (DENSE + ROUTED, FORMATS, FOR_ALL),
        (["mistral"], FORMATS, {"narrow": {}}),
        (["llama", "qwen3_moe"], FORMATS, FOR_TWO),
        (["llama", "qwen3_moe"], ["compressed_tensors"], FLOAT_CASES),
    ]
    for family, format, (name, options) in product(families, formats, cases.items())
}
CODES = re.compile(r"(qweight|weight_packed)$")
FLOATS = re.compile(r"layers.*(weight|_proj)$")
SCALES = re.compile(r"scales$|weight_scale(_inv)?$")
SMALL = 2000
"""Norms and routers have fewer values, and a server may hold them in another type."""
# A server makes these itself, or has defaults for them.
OPTIONAL = re.compile(
    r"g_idx|weight_shape|qzeros|weight_zero_point|w\d+_bias|\.attn\.\w+_(scale|zero_point)$"
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each case that some format holds."""
    folder, made = tmp_path_factory.mktemp("served"), {}
    for family in DENSE + ROUTED:
        tiny.save(tiny.build(family, **SIZES).bfloat16(), folder / family)
    edit_json(folder / "qwen3_5_text/config.json", lambda c: c.update(full_attention_interval=2))
    narrow = SIZES | {"intermediate_size": 192}
    tiny.save(tiny.build("mistral", **narrow).bfloat16(), folder / "mistral")
    for name, (family, options) in CASES.items():
        options = {"algo": "rtn", "force": True, "device": "cpu", "disable": "report", **options}
        try:
            needs_data = bitlathe.plan(folder / family, **options).recipe.nsamples
        except RecipeError:
            continue
        data = DATA if needs_data else {}
        made[name] = bitlathe.quantize(
            folder / family, folder / name, quiet=True, **options, **data
        )
    return made


def load_in(server, folders, scratch):
    """The server's reply for each folder."""
    environment = os.environ | {"PYTHONPATH": str(unpacked()), "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    words = [sys.executable, ROOT / "tests/server_process.py", SERVERS[server], *folders]
    printed = subprocess.check_output(words, env=environment, cwd=scratch, text=True)
    return json.loads(printed.splitlines()[-1])


def refusal(server, result):
    return next(own.refusal for own in result.plan.runtimes if own.name == server)


def totals(sizes):
    """For each block, the bytes of its weights and the number of its scales."""
    counts = Counter()
    for name, (size, count) in sizes.items():
        block = re.search(r"layers\.\d+|lm_head|embed_tokens", name)
        if block and SCALES.search(name):
            counts[block[0], "scales"] += count
        elif block and (CODES.search(name) or (FLOATS.search(name) and count > SMALL)):
            counts[block[0], "bytes"] += size
    return counts


def fault(result, reply):
    """None if every parameter is loaded, and has the size that the checkpoint's scheme gives it."""
    if "error" in reply:
        return reply["error"][-1200:]
    parameters = reply["parameters"]
    empty = [name for name, own in parameters.items() if own["count"] and not own["is_loaded"]]
    if not any(scheme.inputs for scheme in result.plan.schemes if scheme.number_type == "nvfp4"):
        empty = [name for name in empty if "input_global_scale" not in name]
    if empty := [name for name in empty if not OPTIONAL.search(name)]:
        return f"not loaded: {empty}"
    theirs = totals({name: (own["bytes"], own["count"]) for name, own in parameters.items()})
    ours = totals({name: (t.nbytes, t.numel()) for name, t in tensors(result.output).items()})
    return (
        None if theirs == ours else f"it has {dict(theirs - ours)} more, {dict(ours - theirs)} less"
    )


def is_out_of_reach(case, server):
    """These need packages of kernels, torchvision, or another card than the pretended one."""
    if server == "vLLM":
        return case.endswith(("2 bits", "3 bits")) or case.startswith("qwen3_5")
    return case.endswith("MXFP8")


@pytest.mark.parametrize("server", SERVERS)
def test_it_loads_what_the_plan_says(server, results, tmp_path):
    claimed = {
        name: result
        for name, result in results.items()
        if not (refusal(server, result) or is_out_of_reach(name, server))
    }
    replies = load_in(server, [result.output for result in claimed.values()], tmp_path)
    faults = {name: fault(result, replies[str(result.output)]) for name, result in claimed.items()}
    assert {name: found for name, found in faults.items() if found} == {}
    assert len(faults) > 120


def untied(family, folder):
    model = sweep.build(family).bfloat16()
    model.config.tie_word_embeddings = False
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    return tiny.save(model, folder / family)


def has_loaded(reply, pattern):
    found = [own for name, own in reply.get("parameters", {}).items() if re.search(pattern, name)]
    return bool(found) and all(own["is_loaded"] for own in found)


def test_vllm_loads_packed_embeddings_where_the_plan_says(run, tmp_path):
    options = {"format": "compressed_tensors", "embedding_bits": 8, "group_size": 32, "force": True}
    options |= {"ignore": [r"re:layers\.", "lm_head"], "disable": "report"}
    families = [*sorted(VLLM_PACKS_EMBEDDINGS), "mixtral", "qwen3_next", "granitemoe", "gemma2"]
    made = {family: run(untied(family, tmp_path), **options) for family in families}
    for name, rule in {"2 bits": "bits=2", "7 bits": "bits=7", "asym": "bits=8,asym=true"}.items():
        changes = {"embedding_bits": None, "layer": f"embed_tokens:{rule}"}
        made[name] = run(tmp_path / "llama", **options | changes)
    replies = load_in("vLLM", [result.output for result in made.values()], tmp_path)
    for name, result in made.items():
        is_loaded = has_loaded(replies[str(result.output)], r"embed\w*\.weight_packed")
        assert is_loaded != bool(refusal("vLLM", result)), name


def test_sglang_loads_a_caches_scales_where_the_plan_says(run, tmp_path):
    options = {"scheme": "UNQUANTIZED", "kv_cache": "fp8", "force": True, "disable": "report"}
    families = [*sorted(SGLANG_READS_CACHE_SCALES), "granite", "mixtral", "qwen2", "qwen3"]
    made = {family: run(untied(family, tmp_path), **options, **DATA) for family in families}
    replies = load_in("SGLang", [result.output for result in made.values()], tmp_path)
    for name, result in made.items():
        is_loaded = has_loaded(replies[str(result.output)], r"\.[kv]_scale$")
        assert is_loaded != bool(refusal("SGLang", result)), name


def test_vllm_raises_on_static_int8_experts_as_the_plan_says(run, tmp_path):
    source = tiny.save(tiny.build("qwen3_moe", **SIZES).bfloat16(), tmp_path / "source")
    static = {"num_bits": 8, "strategy": "tensor"}
    group = {"targets": ["Linear"], "weights": static, "input_activations": static}
    recipe = modifier(config_groups={"all": group}, ignore=["lm_head"])
    result = run(source, recipe=recipe, force=True, **DATA)
    assert "no kernel for experts" in refusal("vLLM", result)
    (reply,) = load_in("vLLM", [result.output], tmp_path).values()
    assert "Unsupported FusedMoe scheme" in reply["error"]
