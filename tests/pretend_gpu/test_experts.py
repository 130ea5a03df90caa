"""Experts that share launches on the card, against the same experts one by one on the CPU."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from outputs import edit_tensors

import bitlathe
from bitlathe._engine.stacks import stacked_linear
from bitlathe.errors import PluginError, RecipeError

WIDE = tiny.WIDE | {"num_hidden_layers": 1, "moe_intermediate_size": 256}


@pytest.fixture
def experts_on_both(card, run):
    """Pairs of [experts, weights], from the card and from the CPU."""

    def quantize(source, **options):
        card.reset(has_bfloat16=False)  # so that both compute in float32
        options |= {"iters": 3, "amp": False} if options["algo"] == "autoround" else {}
        options |= {} if options["algo"] == "rtn" else {"batch_size": 4}
        results = [run(source, device=d, force=True, **options) for d in ("cuda", "cpu")]
        return zip(*(experts(bitlathe.load(r.output, device="cpu")) for r in results), strict=True)

    return quantize


def experts(model):
    own = model.model.layers[0].mlp.experts
    return own.gate_up_proj.flatten(1), own.down_proj.flatten(1)


def share_equal(one, other):
    return torch.isclose(one, other, rtol=0.01, atol=0).float().mean(1)


@given(st.lists(st.integers(0, 200), min_size=1, max_size=12), st.integers(1, 12))
def test_stacks_multiply_as_single_experts_do(counts, most):
    inputs = [torch.randn(count, 8) for count in counts]
    weights = [[torch.randn(4, 8), torch.randn(6, 8)] for _ in counts]
    biases = [[torch.randn(4), torch.randn(6)] for _ in counts]
    outputs = stacked_linear(inputs, weights, biases, most)
    for rows, own, *layers in zip(inputs, outputs, weights, biases, strict=True):
        expected = [rows @ weight.T + bias for weight, bias in zip(*layers, strict=True)]
        torch.testing.assert_close(own, expected)


@pytest.mark.parametrize("algo", ["imatrix", "gptq", "lathe", "autoround"])
@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.long)])
def test_each_algorithm(family, algo, saved, experts_on_both):
    for pair in experts_on_both(saved(family), algo=algo):
        # The median, since one tie that goes the other way changes much of that expert.
        assert share_equal(*pair).median() > 0.95


@pytest.mark.parametrize("scheme", ["NVFP4A16", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "Q4_K_S"])
def test_no_scale_reaches_from_one_expert_to_the_next(scheme, tmp_path, experts_on_both):
    model = tiny.build("qwen3_moe", **WIDE)
    for parameter in model.model.layers[0].mlp.experts.parameters():
        parameter *= torch.tensor([1, 0.03, 8, 0.3])[:, None, None]
    for pair in experts_on_both(tiny.save(model, tmp_path / "source"), algo="rtn", scheme=scheme):
        assert share_equal(*pair).min() > 0.99


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["NVFP4", "FP8", "W8A8", "Q4_K_S"])
@pytest.mark.parametrize("algo", ["lathe", "autoround"])
def test_other_types_stay_as_near_the_source(algo, scheme, saved, experts_on_both):
    pairs = experts_on_both(saved("qwen3_moe", **WIDE), algo=algo, scheme=scheme)
    for (own, expected), source in zip(
        pairs, experts(tiny.build("qwen3_moe", **WIDE)), strict=True
    ):
        errors = [(weights - source).norm(dim=1) for weights in (own, expected)]
        torch.testing.assert_close(*errors, rtol=0.2, atol=0)


def test_the_expert_that_cannot_be_stored_is_named(run, tmp_path):
    source = tiny.save(tiny.build("qwen3_moe"), tmp_path / "source")
    name = "model.layers.0.mlp.experts.2.down_proj"
    edit_tensors(source, lambda stored: stored[f"{name}.weight"].mul_(1e-9))
    with pytest.raises(RecipeError, match=f"{name} cannot be stored"):
        run(source, device="cuda", format="auto_gptq")


def test_the_expert_with_a_faulty_result_is_named(saved, run):
    name = "model.layers.0.mlp.experts.2.up_proj"

    class Spoiler:
        @bitlathe.hooks.hookimpl(wrapper=True)
        def bitlathe_quantize_block(self):
            results = yield
            results[name].codes[0, 0] = 200
            return results

    with pytest.raises(PluginError, match=f"{name} has codes"):
        run(saved("qwen3_moe"), device="cuda", listeners=[Spoiler()])
