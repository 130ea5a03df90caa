from types import SimpleNamespace

import pytest
import tiny
import torch
from outputs import divergence, files, tensors

import bitlathe
from bitlathe.contracts import GridLimits, Scheme
from bitlathe.manifest import NumberType
from bitlathe_autoround import AutoRoundOptions
from bitlathe_autoround._loss import BlockLoss, Score
from bitlathe_autoround._tunable import Tunable

NORM = "model.layers.0.input_layernorm.weight"
LEFT_UNTUNED = "tuning brought no sure gain, so it is left as it was before tuning"


def rows(count, length):
    return {"dataset": tiny.token_rows(count, length), "nsamples": count, "seqlen": length}


def logit_error(result, model):
    """The logits' distance from `model`'s, on tokens that calibration did not see."""
    unseen = tiny.token_rows(16, 64, seed=5)
    quantized = bitlathe.load(result.output, device="cpu")
    return quantized(unseen).logits.dist(model(unseen).logits)


def weights(result):
    return files(result.output)["model.safetensors"]


def straight_through(exact, rounded):
    return exact + (rounded - exact).detach()


def by_autograd(layer, gradient):
    """The gradients of the nudges and clips, from the definition."""
    nudges, clips = layer.nudges.clone().requires_grad_(), layer.clips.clone().requires_grad_()
    grid, top = layer.grid.map(lambda tensor: tensor.reshape(-1, 1).float()), layer.scheme.max_code
    with torch.enable_grad():
        first, second = (layer.base * clips).reshape(2, -1, 1)
        ideal = (second - first) / top if layer.tunes_zeros else first
        scales = straight_through(ideal, grid.scales)
        zeros = straight_through(-first / scales, grid.zeros) if layer.tunes_zeros else grid.zeros
        offsets = 0 if grid.offsets is None else straight_through(second, grid.offsets)
        steps = (layer.weight - offsets) / scales + nudges
        free = straight_through(steps, steps.round()) + zeros
        inside = (free > -0.5) & (free < top + 0.5)
        codes = torch.where(inside, free, free.detach().clamp(0, top))
        (scales * (codes - zeros) + offsets).backward(gradient)
    return nudges.grad, clips.grad


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("symmetric", "kind"), [(True, "int"), (False, "int"), (False, "affine")])
def test_closed_form_steps_follow_autograd(compiled, dtype, symmetric, kind):
    torch.manual_seed(0)
    scheme = Scheme(3, 32, symmetric, kind)
    limits = GridLimits(dtype, number_types=(NumberType(name="affine", offsets=True),))
    weight = torch.randn(64, 64) * torch.logspace(-4, 0, 64)[:, None]
    groups = scheme.grouped(weight)
    start = limits.cover(0.7 * groups.amin(-1), 0.7 * groups.amax(-1), scheme)
    layer = Tunable(weight, start, scheme, limits, dtype)
    layer.widest, layer.compiled = 2, compiled
    for _ in range(3):
        gradient = torch.randn_like(layer.weight)
        by_nudges, by_clips = by_autograd(layer, gradient)
        nudges = layer.nudges - 0.1 * by_nudges.sign()
        clips = layer.clips - 0.02 * by_clips.sign()
        layer.quantized.grad = gradient.view_as(weight)
        layer.step(0.1, 0.02)
        torch.testing.assert_close(layer.nudges, nudges)
        assert torch.isclose(layer.clips, clips).float().mean() > 0.95
        stored = layer.result(limits).dequantize()
        assert torch.isclose(layer.quantized, stored, rtol=1e-4, atol=1e-9).float().mean() > 0.999


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("asym", [False, True])
def test_tuning_beats_rounding(family, asym, saved, run):
    data = {"dataset": tiny.token_rows(32), "nsamples": 32, "batch_size": 8}
    tuned = run(saved(family), algo="autoround", iters=40, bits=2, asym=asym, **data)
    assert divergence(tuned) < 0.8 * divergence(run(saved(family), bits=2, asym=asym))


def test_a_token_counts_by_its_size_and_not_by_the_square():
    torch.manual_seed(0)
    token, weight = torch.randn(1, 8), torch.randn(8, 8)
    gradients = []
    for size in (1, 1000):
        block = SimpleNamespace(
            batch_count=1,
            layers={"weight": SimpleNamespace(weight=weight)},
            reference_output=lambda batch, size=size: size * token @ weight,
            forward=lambda batch, tensors, size=size, **_: size * token @ tensors["weight"],
        )
        loss = BlockLoss(block, reference_inputs=False, mixed_precision=False)
        rounded = weight.round().requires_grad_()
        with torch.enable_grad():
            loss.add_gradients(0, {"weight": rounded})
        gradients.append(rounded.grad / size)
    assert gradients[0].abs().min() > 0
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("options", "origin"), [({}, "rtn"), ({"warm_start": True}, "lathe")])
def test_step_zero_is_the_starting_algorithm(options, origin, llama, run):
    untuned, start = run(llama, algo="autoround", iters=0, **options), run(llama, algo=origin)
    assert weights(untuned) == weights(start)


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


@pytest.mark.parametrize("compiled", [True, False])
def test_no_step_moves_a_weight_off_its_grid_point_or_collapses_a_grid(compiled):
    scheme, limits = Scheme(4, 32), GridLimits()
    weight = torch.full((2, 32), 1e-6)
    weight[:, 0] = 1
    start = limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme)
    layer = Tunable(weight, start, scheme, limits, torch.float16)
    gradient = torch.ones_like(weight)
    gradient[1, 1:] = -1
    layer.compiled, layer.quantized.grad = compiled, gradient
    layer.step(1.0, 1.0)
    result = layer.result(limits)
    assert not result.dequantize()[:, 1:].any()
    assert (result.grid.scales / start.scales).min() == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1e4, {"iters": 50}),
        (1e2, {"iters": 50, "asym": True}),
        pytest.param(1e4, {}, marks=pytest.mark.long),
        pytest.param(1e4, {"quantized_input": False}, marks=pytest.mark.long),
        pytest.param(1e4, {"norm_bias_tuning": True}, marks=pytest.mark.long),
        pytest.param(1e4, {"warm_start": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_an_outlier_that_a_tiny_column_makes_up_for(size, options, run, tmp_path):
    model = tiny.build()
    model.model.layers[0].mlp.up_proj.weight[3, 5] = size
    model.model.layers[0].mlp.down_proj.weight[:, 3] /= size
    source = tiny.save(model, tmp_path / "source")
    tuned = run(source, algo="autoround", **options)
    rounded = run(source, asym=options.get("asym", False))
    assert logit_error(tuned, model) < logit_error(rounded, model)
    assert options.get("warm_start") or LEFT_UNTUNED not in tuned.notes


@pytest.mark.parametrize(
    ("blocks", "iters"),
    [
        (4, 1),
        (4, 2),
        *(pytest.param(94, iters, marks=pytest.mark.long) for iters in (2, 5, 20)),
    ],
)
def test_a_few_steps_beat_rounding(blocks, iters, saved, run):
    model = tiny.build("qwen3_moe", num_hidden_layers=blocks)
    source = saved("qwen3_moe", num_hidden_layers=blocks)
    tuned = run(source, algo="autoround", iters=iters, **rows(4, 64))
    assert logit_error(tuned, model) < logit_error(run(source), model)


@pytest.mark.parametrize(
    ("count", "length", "iters"),
    [
        (1, 128, 60),
        *(
            pytest.param(count, length, iters, marks=pytest.mark.long)
            for count, length in [(1, 128), (2, 64), (16, 8), (1, 1024)]
            for iters in (1, 20, 200, 1000)
        ),
    ],
)
def test_a_few_rows_are_not_overfitted(count, length, iters, llama, run):
    model = tiny.build()
    tuned = run(llama, algo="autoround", iters=iters, **rows(count, length))
    assert logit_error(tuned, model) <= logit_error(run(llama), model)


def test_too_few_tokens_to_judge_by_are_not_tuned_on(llama, run):
    result = run(llama, algo="autoround", **rows(1, 32))
    assert weights(result) == weights(run(llama))
    assert list(result.notes) == ["fewer than 128 calibration tokens, so it is not tuned"]


@pytest.mark.parametrize(
    "options",
    [
        {"asym": True, "scale_dtype": "bfloat16"},
        {"norm_bias_tuning": True},
        {"quantized_input": False},
        {"warm_start": True},
    ],
    ids=str,
)
def test_a_block_that_tuning_harms_keeps_its_start(options, saved, run):
    model = saved(num_hidden_layers=1)
    harmed = run(model, algo="autoround", bits=8, iters=2, lr=1, minmax_lr=1, **options)
    start = run(model, algo="autoround", bits=8, iters=0, **options)
    assert weights(harmed) == weights(start)
    assert list(harmed.notes[LEFT_UNTUNED]) == ["model.layers.0"]


@pytest.mark.parametrize(
    ("total", "held_out", "better"),
    [
        (9, [], True),
        (9, [0.9, 0.8, 0.9], True),
        (9, [1.1, 1.1, 1.2], False),
        (9, [0.1, 1.8, 1.0], False),
        (11, [0.9, 0.8, 0.9], False),
        (torch.nan, [], False),
    ],
)
def test_a_gain_must_show_overall_and_on_held_out_tokens(total, held_out, better):
    start = Score(10, torch.ones(len(held_out)))
    assert Score(total, torch.tensor(held_out)).beats(start) == better


def test_an_expert_without_tokens_keeps_its_start(run, tmp_path):
    model = tiny.build("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    model.model.layers[0].mlp.router.bias[3] = -1e4
    source = tiny.save(model, tmp_path / "source")
    tuned = tensors(run(source, algo="autoround", iters=4).output)
    rounded = tensors(run(source).output)
    changed = {name for name in rounded if not torch.equal(rounded[name], tuned[name])}
    assert any(".experts.2." in name for name in changed)
    assert not any(".experts.3." in name for name in changed)


def test_a_recipes_step_size_does_not_soar_in_a_short_run():
    merged = AutoRoundOptions.override({"iters": 200, "lr": 0.005}, {"iters": 2})
    assert merged["lr"] == pytest.approx(0.02)
