from types import SimpleNamespace

import pytest
import tiny
import torch
from outputs import divergence, files, tensors

from bitlathe.contracts import GridLimits, Scheme
from bitlathe_autoround import AutoRoundOptions
from bitlathe_autoround._algorithm import AutoRound
from bitlathe_autoround._attention import AttentionInStrips
from bitlathe_autoround._kernel import step_compiled
from bitlathe_autoround._tunable import Tunable

NORM = "model.layers.0.input_layernorm.weight"


def straight_through(exact, rounded):
    return exact + (rounded - exact).detach()


def by_autograd(layer, gradient):
    """The gradients of the offsets and clips, from the definition."""
    offsets, clips = layer.offsets.clone().requires_grad_(), layer.clips.clone().requires_grad_()
    top = layer.scheme.max_code
    with torch.enable_grad():
        low, high = (layer.base * clips).split(1, 1)
        scales = straight_through(
            low if layer.scheme.symmetric else (high - low) / top, layer.scales
        )
        zeros = (
            layer.zeros if layer.scheme.symmetric else straight_through(-low / scales, layer.zeros)
        )
        steps = layer.weight / scales + offsets
        free = straight_through(steps, steps.round()) + zeros
        inside = (free > -0.5) & (free < top + 0.5)
        codes = torch.where(inside, free, free.detach().clamp(0, top))
        (scales * (codes - zeros)).backward(gradient)
    return offsets.grad, clips.grad


@pytest.mark.parametrize("kernel", [step_compiled, Tunable.step_in_torch])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("symmetric", [True, False])
def test_closed_form_steps_follow_autograd(kernel, dtype, symmetric):
    torch.manual_seed(0)
    scheme, limits = Scheme(3, 32, symmetric), GridLimits(dtype)
    weight = torch.randn(64, 64) * torch.logspace(-4, 0, 64)[:, None]
    groups = scheme.grouped(weight)
    start = limits.cover(0.7 * groups.amin(-1), 0.7 * groups.amax(-1), scheme)
    layer = Tunable(weight, start, scheme, limits, dtype)
    layer.widest = 2
    for _ in range(3):
        gradient = torch.randn_like(layer.weight)
        by_offsets, by_clips = by_autograd(layer, gradient)
        offsets, clips = (
            layer.offsets - 0.1 * by_offsets.sign(),
            layer.clips - 0.02 * by_clips.sign(),
        )
        kernel(layer, gradient, 0.1, 0.02)
        torch.testing.assert_close(layer.offsets, offsets)
        used = slice(1 if symmetric else 2)
        assert torch.isclose(layer.clips[:, used], clips[:, used]).float().mean() > 0.99
        matching = torch.isclose(
            layer.quantized, layer.result(limits).dequantize(), rtol=1e-5, atol=0
        )
        assert matching.float().mean() > 0.999


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("asym", [False, True])
def test_tuning_beats_rounding(family, asym, saved, run):
    data = {"dataset": tiny.token_rows(32), "nsamples": 32, "batch_size": 8}
    tuned = run(saved(family), algo="autoround", iters=40, bits=2, asym=asym, **data)
    assert divergence(tuned) < 0.8 * divergence(run(saved(family), bits=2, asym=asym))


def test_a_token_counts_by_its_size_and_not_by_the_square():
    torch.manual_seed(0)
    tuner, token, weight = AutoRound(AutoRoundOptions()), torch.randn(1, 8), torch.randn(8, 8)
    gradients = []
    for size in (1, 1000):
        block = SimpleNamespace(
            device=token.device,
            reference_output=lambda batch, size=size: size * token @ weight,
            forward=lambda batch, tensors, size=size, **_: size * token @ tensors["weight"],
        )
        rounded = weight.round().requires_grad_()
        with torch.enable_grad():
            tuner._add_gradients(block, 0, {"weight": rounded}, mixed=False)
        gradients.append(rounded.grad / size)
    assert gradients[0].abs().min() > 0
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("options", "origin"), [({}, "rtn"), ({"warm_start": True}, "lathe")])
def test_step_zero_is_the_starting_algorithm(options, origin, llama, run):
    untuned, start = run(llama, algo="autoround", iters=0, **options), run(llama, algo=origin)
    assert files(untuned.output)["model.safetensors"] == files(start.output)["model.safetensors"]


@pytest.mark.parametrize(
    "option",
    [
        {"iters": 7},
        {"lr": 0.01},
        {"minmax_lr": 0.01},
        {"gradient_accumulate_steps": 2},
        {"quantized_input": False},
        {"minmax_tuning": False},
        {"norm_bias_tuning": True},
        {"scale_dtype": "bfloat16"},
        {"amp": True},
        {"batch_size": 2},
        {"seed": 1},
        {"observer": "mse"},
    ],
    ids=str,
)
def test_each_option_has_an_effect(option, llama, run):
    base = {"algo": "autoround", "iters": 6, "amp": False}
    result = run(llama, **base | option)
    plain, changed = tensors(run(llama, **base).output), tensors(result.output)
    differing = {name for name in plain if not torch.equal(plain[name], changed[name])}
    assert differing or any("no bfloat16 units" in message for message in result.notes)
    assert (NORM in differing) == ("norm_bias_tuning" in option)


@pytest.mark.parametrize("asym", [False, True])
def test_a_warm_start_tunes_scales_and_keeps_the_codes(asym, saved, run):
    options = {
        "bits": 2,
        "asym": asym,
        "dataset": tiny.token_rows(32),
        "nsamples": 32,
        "batch_size": 8,
    }
    model = saved(num_hidden_layers=1)
    start, tuned = (
        run(model, algo="lathe", **options),
        run(model, algo="autoround", warm_start=True, iters=30, **options),
    )
    for name, tensor in tensors(start.output).items():
        assert torch.equal(tensor, tensors(tuned.output)[name]) != name.endswith("scales")
    assert divergence(tuned) < divergence(start)


def test_without_minmax_tuning_the_scales_are_the_observers(llama, run):
    tuned = tensors(run(llama, algo="autoround", iters=6, minmax_tuning=False).output)
    for name, tensor in tensors(run(llama).output).items():
        assert torch.equal(tensor, tuned[name]) != name.endswith("qweight")


@pytest.mark.parametrize(
    ("length", "key_heads", "causal", "calls"),
    [(256, 4, True, 4), (301, 2, True, 4), (256, 4, False, 1), (64, 2, True, 1)],
)
def test_attention_in_strips_gives_torchs_values_and_gradients(length, key_heads, causal, calls):
    torch.manual_seed(0)
    inputs = [torch.randn(2, n, length, 16).requires_grad_() for n in (4, key_heads, key_heads)]
    options = {"is_causal": causal, "scale": 0.3, "enable_gqa": key_heads < 4}

    def results():
        with torch.enable_grad():
            output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
            return output, torch.autograd.grad(output.square().sum(), inputs)

    expected = results()
    with torch.profiler.profile() as profile, AttentionInStrips():
        actual = results()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert sum(e.name == "aten::scaled_dot_product_attention" for e in profile.events()) == calls
