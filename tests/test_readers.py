"""Every scheme reloads through the format's own library, with no missing keys."""

import re

import pytest
import tiny
import torch
from outputs import edit_tensors, tensors

import bitlathe
from bitlathe.errors import RecipeError

FORMATS = ["auto_round", "auto_gptq", "compressed_tensors"]
WIDE = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 256}
AS_AWQ = {"asym": True, "packing_format": "auto_round:auto_awq"}
ROUTER = {"layer": ["mlp.gate:bits=4"]}


@pytest.mark.parametrize("asym", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("format", FORMATS)
def test_each_width_and_symmetry(format, bits, asym, llama, run, readers):
    assert readers.fault(run(llama, format=format, bits=bits, asym=asym, group_size=32)) is None


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_dynamic_act_order(bits, llama, run, readers):
    result = run(
        llama, algo="gptq", format="auto_gptq", actorder="dynamic", bits=bits, group_size=32
    )
    index = tensors(result.output)["model.layers.0.mlp.down_proj.g_idx"]
    assert not torch.equal(index, index.sort().values)
    assert index.bincount().tolist() == [32] * 4
    assert readers.fault(result) is None


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": -1},
        {"layer": ["self_attn:bits=8,group_size=32"]},
        {"ignore": ["layers.1.mlp"]},
        {"ignore": ["down_proj"]},
        {"lm_head": True},
        {"algo": "gptq", "lm_head": True, "layer": ["lm_head:bits=8"]},
        {"algo": "autoround", "iters": 3, "norm_bias_tuning": True, "lm_head": True},
    ],
    ids=str,
)
def test_per_layer_choices(format, options, llama, run, readers):
    assert readers.fault(run(llama, format=format, **options)) is None


@pytest.mark.parametrize("format", FORMATS)
def test_a_bfloat16_model(format, tmp_path, run, readers):
    source = tiny.save(tiny.build().bfloat16(), tmp_path / "source")
    assert readers.fault(run(source, format=format, algo="gptq")) is None


def test_the_second_gptq_zero_convention(llama, run, readers):
    result = run(llama, format="auto_gptq", asym=True, checkpoint_format="gptq_v2")
    assert readers.fault(result) is None


def test_symmetric_and_asymmetric_layers_together(llama, run, readers):
    assert readers.fault(run(llama, layer=["mlp:asym=true,bits=3"])) is None


@pytest.mark.parametrize("format", ["auto_round", "compressed_tensors"])
def test_experts_with_a_scheme_of_their_own(format, saved, run, readers):
    assert readers.fault(run(saved("qwen3_moe"), format=format, layer=["self_attn:bits=8"])) is None
    spared = run(saved("qwen3_moe"), format=format, ignore=["experts"])
    readers.check_verdict(spared)


def test_the_reader_check_can_fail(llama, run, readers):
    result = run(llama)
    edit_tensors(result.output, lambda stored: stored.pop("model.layers.1.mlp.up_proj.scales"))
    assert "up_proj" in readers.fault(result)


@pytest.mark.parametrize(
    "options",
    [{}, {"asym": True, "group_size": 32}, {"group_size": -1, "ignore": ["layers.1.mlp"]}],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen2", "llava"])
def test_awq(family, options, saved, run, readers):
    assert readers.fault(run(saved(family), format="auto_awq", **options)) is None


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_auto_round_packs_asymmetric_4_bits_as_awq(family, saved, run, readers):
    result = run(saved(family), asym=True)
    assert "auto_round:auto_awq" in (result.output / "config.json").read_text()
    assert not any(runtime.refusal for runtime in result.plan.runtimes)
    assert readers.fault(result) is None


@pytest.mark.long
@pytest.mark.parametrize(
    ("format", "family", "sizes", "options"),
    [
        ("auto_gptq", "llama", {}, {"asym": True, "lm_head": True}),
        ("auto_gptq", "llama", {}, {"asym": True, "layer": ["self_attn:bits=8"]}),
        ("auto_gptq", "llama", {}, {"asym": True, "ignore": ["layers.1.mlp"]}),
        ("auto_gptq", "qwen3_moe", {}, {"ignore": ["experts"]}),
        ("auto_gptq", "qwen3_moe", {"num_experts": 32}, {**ROUTER, "ignore": ["experts"]}),
        ("auto_awq", "qwen3_moe", {}, {"ignore": ["experts"]}),
        ("auto_awq", "qwen3_moe", {"num_experts": 32}, {**ROUTER, "ignore": ["experts"]}),
        ("auto_round", "qwen3_moe", {"num_experts": 32}, ROUTER),
        ("auto_round", "qwen3_next", {"num_experts": 32}, ROUTER),
        ("auto_round", "mixtral", {"num_local_experts": 32}, ROUTER),
        ("compressed_tensors", "qwen3_moe", {}, ROUTER),
        ("compressed_tensors", "qwen3_moe", {}, {"asym": True}),
        ("compressed_tensors", "qwen3_moe", {}, {"layer": ["layers.0.mlp.experts:bits=8"]}),
        ("compressed_tensors", "gpt_oss", {}, {"ignore": ["experts"]}),
    ],
    ids=str,
)
def test_the_verdict_holds_for_unusual_layers(format, family, sizes, options, saved, run, readers):
    readers.check_verdict(run(saved(family, **sizes), format=format, force=True, **options))


@pytest.mark.long
@pytest.mark.parametrize("group_size", [-1, 8, 16, 256, 512])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "auto_round"},
        {"format": "auto_round", **AS_AWQ},
        {"format": "auto_gptq"},
        {"format": "auto_gptq", "asym": True},
        {"format": "auto_gptq", "asym": True, "bits": 8},
        {"format": "auto_awq"},
        {"format": "compressed_tensors"},
    ],
    ids=str,
)
def test_the_verdict_holds_for_each_group_size(options, group_size, saved, run, readers):
    """On wide layers: a tiny model's whole row is as long as a usual group."""
    readers.check_verdict(run(saved(**WIDE), group_size=group_size, force=True, **options))


def advised(message):
    """The flags that a message names, as keywords. Of several values, the first."""
    pairs = re.findall(r"--([\w-]+) ([\w:]+)", message)
    assert pairs, f"no advice in: {message}"
    return {flag.replace("-", "_"): value for flag, value in pairs}


def refusals(model, options):
    plan = bitlathe.plan(model, **{"algo": "rtn", **options})
    return {runtime.name: runtime.refusal for runtime in plan.runtimes}


@pytest.mark.parametrize(
    ("runtime", "family", "options"),
    [
        ("transformers", "gpt2", {"format": "auto_awq"}),
        ("transformers", "mixtral", {"format": "auto_awq"}),
        ("transformers", "gpt2", {"format": "compressed_tensors"}),
        ("transformers", "gpt2", {"format": "compressed_tensors", "bits": 5}),
        ("transformers", "granitemoe", {"format": "compressed_tensors", "bits": 6}),
        ("transformers", "llama", {"format": "auto_gptq", "asym": True, "group_size": 16}),
        ("vLLM", "llama", {"format": "auto_gptq", "algo": "gptq", "actorder": "dynamic"}),
        ("vLLM", "llama", {"asym": True, "bits": 3}),
        ("SGLang", "llama", {"asym": True, "bits": 8}),
        ("SGLang", "llama", {"packing_format": "auto_round"}),
        ("SGLang", "llama", {"packing_format": "auto_round", "asym": True}),
    ],
    ids=str,
)
def test_the_advice_in_a_refusal_lifts_it(runtime, family, options, saved):
    model = saved(family, **tiny.SERVED) if runtime == "SGLang" else saved(family)
    advice = advised(refusals(model, options)[runtime])
    assert refusals(model, options | advice)[runtime] is None


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"format": "auto_gptq", "algo": "gptq", "actorder": "dynamic", "bits": 3}),
        ("llama", {"asym": True, "group_size": 16}),
        ("gpt2", {"asym": True, "bits": 8}),
    ],
    ids=str,
)
def test_no_flag_is_advised_that_would_not_be_enough(family, options, saved):
    assert "--" not in refusals(saved(family), options)["vLLM"]


@pytest.mark.parametrize(
    "options",
    [
        {"format": "auto_awq", "lm_head": True},
        {"packing_format": "auto_round:auto_gptq", "asym": True},
    ],
    ids=str,
)
def test_the_advice_in_an_error_gives_a_portable_result(options, served_llama):
    with pytest.raises(RecipeError) as error:
        refusals(served_llama, options)
    assert not any(refusals(served_llama, options | advised(str(error.value))).values())
