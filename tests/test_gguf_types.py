"""llama.cpp's block types and mixes, and files that other tools wrote."""

import re

import gguf
import numpy as np
import pytest
import tiny
import torch
from outputs import divergence
from readers import gguf_file, llama_cpp, llama_cpp_error

import bitlathe
from bitlathe._checkpoint.packing import same_weight
from bitlathe.contracts import GridLimits
from bitlathe.errors import ModelError, RecipeError
from bitlathe.testing._packers import _extreme
from bitlathe_gguf import _blocks
from bitlathe_gguf._architecture import place_of
from bitlathe_gguf._types import BLOCK_TYPES, FLOAT_MIXES, MIXES, NUMBER_TYPES

DATA = {"dataset": tiny.token_rows(32), "nsamples": 32, "seqlen": 48, "batch_size": 16}
DEEP = {"num_hidden_layers": 16, "intermediate_size": 256}


@pytest.fixture
def wide(saved):
    return saved(**tiny.WIDE)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_gguf_package_decodes_each_type_as_we_do(name):
    torch.manual_seed(0)
    scheme = _blocks.SCHEMES[name]
    weight = _extreme((24, 512), scheme, GridLimits(number_types=NUMBER_TYPES))
    stored = _blocks.pack(weight)
    theirs = gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[name])
    assert np.array_equal(theirs, weight.dequantize().numpy())
    assert same_weight(_blocks.unpack(stored, scheme), weight)


@pytest.mark.parametrize("name", [*BLOCK_TYPES, *FLOAT_MIXES])
def test_llama_cpp_runs_each_type(name, wide, run, tmp_path):
    output = run(wide, scheme=name).output
    assert types_in(gguf_file(output))["blk.0.attn_q.weight"] == name
    assert llama_cpp_error(output, "A lathe", tmp_path) < 0.05


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", tiny.WIDE | DEEP),
        ("llama", DEEP | {"tie_word_embeddings": True}),
        ("mixtral", tiny.WIDE | {"num_local_experts": 8}),
        pytest.param("phi3", tiny.WIDE | DEEP | {"num_key_value_heads": 8}, marks=pytest.mark.long),
    ],
    ids=["wide", "narrow and tied", "eight experts", "fused"],
)
def test_the_mixes_are_llama_quantizes(family, changes, saved, run, tmp_path):
    source = saved(family, **changes)
    original = gguf_file(run(source, scheme="F16").output)
    for mix in MIXES.keys() - FLOAT_MIXES:
        log = llama_cpp("llama-quantize", "--dry-run", original, mix, "1")
        theirs = dict(re.findall(r"(\S+)\.weight .*MiB \((\w+)\)", log))
        plan = bitlathe.plan(source, scheme=mix, algo="rtn")
        ours = {
            place_of(spec.name, plan.layout).names[0]: _blocks.TYPE_NAMES[scheme]
            for spec, scheme in plan.quantized
        }
        assert ours == {name: kind.upper() for name, kind in theirs.items()}, mix


def test_the_plan_shows_the_mix_and_the_fallbacks(saved):
    plan = bitlathe.plan(saved(intermediate_size=256), scheme="Q4_K_M")
    reasons = {layer.spec.name: layer.reason for layer in plan.layers}
    assert reasons["model.layers.1.mlp.down_proj"] == "as in Q4_K_M"
    assert reasons["model.layers.1.mlp.up_proj"].startswith("Q5_0, as Q4_K needs a width")
    assert not plan.problems


def test_rules_and_the_embeddings_bits_change_a_mix(wide, run):
    rules = ["up_proj:bits=6", "q_proj:scheme=IQ4_XS"]
    result = run(wide, scheme="Q4_K_S", layer=rules, ignore="k_proj", embedding_bits=3)
    types = types_in(gguf_file(result.output))
    roles = ["blk.0.ffn_up", "blk.0.attn_q", "blk.0.attn_k", "token_embd", "output"]
    assert [types[f"{role}.weight"] for role in roles] == ["Q6_K", "IQ4_XS", "F32", "Q3_K", "Q3_K"]
    again = run(wide, recipe=result.output)
    assert gguf_file(again.output).read_bytes() == gguf_file(result.output).read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "Q4_0", "bits": 8}, "Q4_0 fixes the bits"),
        ({"scheme": "Q4_K_M", "format": "auto_round"}, "cannot hold the number type q4_k"),
        ({"scheme": "Q4_K_M", "target_bits": 4}, "fixes the size"),
        ({"scheme": "Q4_K_M", "embedding_bits": 7}, "no type of 7 bits"),
        ({"scheme": "Q4_0", "embedding_bits": 4, "gguf_embeddings": "float"}, "only one of"),
    ],
    ids=str,
)
def test_contradictions_are_refused(options, words, wide):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(wide, **options)


def test_float16_refuses_a_weight_that_overflows(tmp_path, run):
    model = tiny.build()
    model.lm_head.weight[0, 0] = 1e5
    source = tiny.save(model, tmp_path / "source")
    with pytest.raises(ModelError, match="use --scheme BF16"):
        run(source, scheme="F16")
    run(source, scheme="BF16")


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K_S"])
def test_lathe_beats_rounding_on_two_levels_of_scales(name, wide, run):
    solved = run(wide, scheme=name, algo="lathe", **DATA)
    assert divergence(solved) < 0.8 * divergence(run(wide, scheme=name))


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("llama", False), ("mixtral", False)], ids=str
)
def test_a_size_budget_chooses_among_the_types(family, tied, saved, run, tmp_path):
    source = saved(family, **tiny.WIDE, tie_word_embeddings=tied)
    named = run(source, scheme="Q3_K_L")
    size = gguf_file(named.output).stat().st_size
    result = run(source, format="gguf", target_size=size, **DATA)
    assert 0.95 * size < gguf_file(result.output).stat().st_size <= size
    assert len(result.plan.schemes) > 2
    assert result.plan.embedding_scheme != _blocks.SCHEMES["Q8_0"] or tied
    assert divergence(result) < divergence(named)
    assert llama_cpp_error(result.output, "A lathe", tmp_path) < 0.05


@pytest.mark.parametrize("mix", ["Q3_K_M", "IQ4_XS", "IQ3_S"])
def test_eval_and_verify_take_llama_quantizes_file(mix, wide, run, tmp_path):
    path = tmp_path / "theirs.gguf"
    llama_cpp("llama-quantize", gguf_file(run(wide, scheme="F16").output), path, mix, "1")
    assert bitlathe.verify(path).problems == []
    assert llama_cpp_error(path, "A lathe", tmp_path) < 0.05
    ours = run(wide, scheme="Q8_0").output
    options = {"nsamples": 1, "seqlen": 64, "device": "cpu"}
    theirs, own = bitlathe.compare([path, gguf_file(ours)], **options)
    assert 0 < own.kl_divergence < theirs.kl_divergence / 10
    with pytest.raises(ModelError, match="pass --source"):
        bitlathe.evaluate(path, **options)


def test_files_that_are_no_model_are_refused(wide, run, tmp_path):
    output = run(wide, scheme="Q4_0").output
    whole = gguf_file(output).read_bytes()
    for content in (b"", b"some text, and more of it", whole[:200], whole[:-1000]):
        (tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(ModelError, match="truncated or damaged"):
            bitlathe.verify(tmp_path / "bad.gguf")
    with pytest.raises(ModelError, match="pass the checkpoint's folder"):
        bitlathe.verify(output / "config.json")

    # Q4_K takes as many bytes as Q4_0.
    gguf_file(run(wide, scheme="Q4_K_S").output).replace(gguf_file(output))
    with pytest.raises(ModelError, match=r"config\.json declares"):
        bitlathe.verify(output)
