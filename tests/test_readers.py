"""Every scheme reloads through the format's own library, with no missing keys."""

import pytest
import tiny
import torch
from outputs import edit_tensors, tensors

FORMATS = ["auto_round", "auto_gptq", "compressed_tensors"]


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
    assert bool(readers.fault(spared)) == bool(spared.plan.runtimes[0].refusal)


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
