"""The plan's claims about vLLM and SGLang. test_servers.py has their own loaders check them."""

import json

import pytest
import sweep
import tiny
import torch
from configs import modifier
from outputs import tensors

import bitlathe

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 2}
STATIC_INT8 = {"num_bits": 8, "strategy": "tensor"}
STATIC_GROUP = {"targets": ["Linear"], "weights": STATIC_INT8, "input_activations": STATIC_INT8}
EMBEDDINGS = {"format": "compressed_tensors", "embedding_bits": 8}


def verdicts(model, **options):
    plan = bitlathe.plan(model, **{"algo": "rtn", **options})
    return {runtime.name: runtime for runtime in plan.runtimes}


def test_lfm2s_fused_layers_share_nvfp4s_global_scale(run, tmp_path):
    model = sweep.build("lfm2")
    model.model.layers[0].feed_forward.w1.weight *= 8
    stored = tensors(run(tiny.save(model, tmp_path / "source"), scheme="NVFP4A16").output)
    name = "model.layers.0.feed_forward.{}.weight_global_scale"
    assert stored[name.format("w1")] == stored[name.format("w3")] != stored[name.format("w2")]


@pytest.mark.parametrize(
    ("server", "family", "options", "words"),
    [
        ("vLLM", "mixtral", EMBEDDINGS, "packed embeddings for mixtral"),
        ("vLLM", "qwen3_5_text", EMBEDDINGS, "packed embeddings for qwen3_5_text"),
        ("vLLM", "llama", EMBEDDINGS | {"embedding_bits": 6}, "2, 4 or 8 bits"),
        ("vLLM", "llama", EMBEDDINGS | {"layer": "embed_tokens:asym=true"}, "symmetric"),
        ("vLLM", "mixtral", {"recipe": modifier(config_groups={"a": STATIC_GROUP})}, "experts"),
        ("vLLM", "mixtral", {"scheme": "W4AFP8"}, "experts in multiples of 256"),
        ("SGLang", "mixtral", {"scheme": "MXFP8"}, "no kernel for experts"),
        ("SGLang", "granite", {"scheme": "FP8", "kv_cache": "fp8"}, "scales for granite"),
        ("SGLang", "mixtral", {"scheme": "FP8", "kv_cache": "fp8"}, "scales for mixtral"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_server_refuses(server, family, options, words, saved):
    assert words in verdicts(saved(family, **WIDE), **options)[server].refusal


def as_vllm_serves(scales):
    """Each row goes to E4M3 under its own largest, and then again at an eighth of that."""
    row_scales = scales.float().abs().amax(1, keepdim=True) / 448
    once = (scales.float() / row_scales).to(torch.float8_e4m3fn).float()
    return (once / 8).to(torch.float8_e4m3fn).float() * (8 * row_scales)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"algo": "rtn"}),
        (torch.bfloat16, {"algo": "lathe"}),
        (torch.bfloat16, {"algo": "autoround", "iters": 3}),
        (torch.float32, {"algo": "gptq", "steps": "distill", "nsamples": 8}),
    ],
    ids=str,
)
def test_w4afp8s_scales_are_those_that_vllm_serves(dtype, options, run, tmp_path):
    model = tiny.build(**WIDE | {"intermediate_size": 512, "num_hidden_layers": 1})
    model.model.layers[0].mlp.down_proj.weight[:4, :128] = 0
    result = run(tiny.save(model.to(dtype), tmp_path / "source"), scheme="W4AFP8", **options)
    scales = tensors(result.output)["model.layers.0.mlp.down_proj.weight_scale"]
    assert len(scales[4:].unique(dim=1).T) == 4
    assert torch.equal(as_vllm_serves(scales), scales.float())
    assert torch.equal(scales.bfloat16().float(), scales.float())


def test_fused_layers_at_different_depths_share_a_global_scale(run, tmp_path):
    model = sweep.build("kimi_linear")
    model.model.layers[0].self_attn.q_proj.weight *= 8
    stored = tensors(run(tiny.save(model, tmp_path / "source"), scheme="NVFP4A16").output)
    name = "model.layers.0.self_attn.{}_proj.weight_global_scale"
    assert stored[name.format("q")] == stored[name.format("f_a")] != stored[name.format("o")]


def test_what_a_server_needs(saved, tmp_path):
    wide, half = saved(**WIDE), tiny.save(tiny.build(**WIDE).half(), tmp_path)
    narrow = saved(**WIDE | {"num_key_value_heads": 1, "num_attention_heads": 4, "head_dim": 32})
    assert verdicts(wide, scheme="W4AFP8")["vLLM"].refusal is None
    assert "--dtype bfloat16" in verdicts(half, scheme="W4AFP8")["vLLM"].refusal
    assert "multiples of 128 x 128" in verdicts(narrow, scheme="W4AFP8")["vLLM"].refusal
    (cards,) = verdicts(wide, scheme="FP8_BLOCK")["SGLang"].remarks
    assert "from Ada" in cards and "Ampere" not in cards
    assert "FlashAttention 3" in verdicts(wide, kv_cache="fp8_per_head")["vLLM"].remarks[-1]


def test_packed_embeddings_are_declared_by_class_too(saved, run):
    config = json.loads((run(saved("mistral"), **EMBEDDINGS).output / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"].values()
    assert [
        group["weights"]["num_bits"] for group in groups if "Embedding" in group["targets"]
    ] == [8]
