"""Rounded inputs and KV caches: their arithmetic, their ranges, and what calibration sees."""

import json

import pytest
import tiny
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    compute_dynamic_scales_and_zp,
    generate_gparam,
)
from configs import AUTO_ROUND, modifier
from hypothesis import given, settings
from hypothesis import strategies as st
from outputs import divergence, edit_tensors, tensors

import bitlathe
from bitlathe._engine.ranges import _Histogram
from bitlathe.contracts import GridLimits, Statistics
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Activations
from bitlathe_compressed_tensors._activations import pack_range, round_activations
from bitlathe_compressed_tensors._arguments import activation_arguments
from bitlathe_compressed_tensors._types import E2M1, E4M3, KV_CACHES, PRESETS

DATA = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48}
KINDS = {
    str(kind): kind
    for kind in (
        *(preset.inputs for preset in PRESETS.values() if preset.inputs),
        *(Activations(bits=8, per="tensor", static=True, symmetric=s) for s in (True, False)),
        Activations(bits=8, symmetric=False),
        Activations(bits=8, per="tensor"),
        Activations(bits=4, per="group", group_size=32),
    )
}
STATIC_INT8 = {"num_bits": 8, "strategy": "tensor"}
PER_CHANNEL = {"num_bits": 8, "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float"}


def spelled_out(weights, inputs, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return modifier(config_groups={"all": group}, ignore=["lm_head"], **others)


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=5)
@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-3, 1, 300]))
def test_the_rounding_is_theirs(name, seed, size):
    scheme, generator = KINDS[name], torch.Generator().manual_seed(seed)
    values = size * torch.randn(2, 9, 256, generator=generator) ** 3
    values[0, 0] = 0
    low, high = values.min()[None] / 2, values.max()[None] / 2  # so that some are clipped
    stored = pack_range(low, high, "input", scheme, GridLimits(torch.float32))
    ours = round_activations(values, "input", scheme, stored if scheme.static else {})

    arguments = QuantizationArgs(**activation_arguments(scheme))
    divisor = generate_gparam(low, high) if scheme.number_type == "nvfp4" else None
    if arguments.dynamic:
        grid = compute_dynamic_scales_and_zp(values, arguments, None, divisor)
    else:
        grid = calculate_qparams(low, high, arguments)
    theirs = fake_quantize(values, *grid, arguments, global_scale=divisor)
    assert not ours[0, 0].any()
    # A peak lies exactly between two integers, so its last bit decides.
    assert torch.isclose(ours, theirs, rtol=1e-5, atol=0).flatten(0, 1)[1:].float().mean() > 0.999


def test_the_tables_are_the_hardwares():
    assert E2M1.magnitudes == (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    patterns = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert list(E4M3.magnitudes) == patterns.float().tolist()


@given(seed=st.integers(0, 1000))
@settings(max_examples=10)
def test_a_histogram_keeps_the_extremes_and_the_quantiles(seed):
    values = torch.randn(1, 4000, generator=torch.Generator().manual_seed(seed)) ** 3
    halves = _Histogram.of(values[:, :1000]).plus(_Histogram.of(values[:, 1000:].contiguous()))
    points, counts = halves.points(0)
    assert (points[0], points[-1]) == (values.min(), values.max())
    torch.testing.assert_close(
        points.repeat_interleave(counts), values[0].sort().values, rtol=0.032, atol=0
    )


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        (PER_CHANNEL, STATIC_INT8),
        ({"num_bits": 8, "strategy": "tensor"}, STATIC_INT8 | {"symmetric": False}),
        (PER_CHANNEL | {"symmetric": False}, {"strategy": "token", "dynamic": True}),
        (PER_CHANNEL, {"strategy": "token", "dynamic": True, "symmetric": False}),
        ({"num_bits": 4, "group_size": 32}, {"num_bits": 4, "group_size": 32, "dynamic": True}),
        (FP8 | {"strategy": "channel"}, FP8 | {"observer": "mse"}),
        (FP8 | {"strategy": "block", "block_structure": "32x32"}, FP8 | {"dynamic": True}),
        (FP8 | {"group_size": 32}, None),
        ({"num_bits": 4, "strategy": "tensor", "symmetric": False}, None),
    ],
    ids=str,
)
def test_a_recipe_that_spells_them_out(weights, inputs, llama, run, readers):
    data = DATA if inputs and not inputs.get("dynamic") else {}
    result = run(llama, recipe=spelled_out(weights, inputs), **data)
    config = json.loads((result.output / "config.json").read_text())["quantization_config"]
    (written,) = config["config_groups"].values()
    for section, asked in (("weights", weights), ("input_activations", inputs)):
        ours, theirs = (
            each and QuantizationArgs(**each).model_dump(exclude={"observer"})
            for each in (written.get(section), asked)
        )
        assert ours == theirs
    assert readers.fault(result) is None


@pytest.mark.parametrize(
    ("weights", "inputs", "words"),
    [
        (PER_CHANNEL, {"group_size": 32}, "activations by group with dynamic false"),
        (FP8 | {"symmetric": False}, None, "floats with zero points"),
        ({"num_bits": 6, "type": "float", "group_size": 32}, None, "6-bit numbers"),
        (FP8 | {"strategy": "block", "block_structure": [7, 8]}, None, "blocks of 7 rows"),
        (None, FP8, "inputs without weights"),
        (PER_CHANNEL, FP8 | {"strategy": "attn_head"}, "cannot hold inputs"),
    ],
    ids=str,
)
def test_what_a_recipe_cannot_have(weights, inputs, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, recipe=spelled_out(weights, inputs))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("NVFP4", (4, 16, "nv_fp", 4, "nv_fp4_with_static_gs", 16)),
        ("NVFP4A16", (4, 16, "nv_fp", 16, None, None)),
        ("MXFP4", (4, 32, "mx_fp", 4, "mx_fp_rceil", 32)),
        ("MXFP8", (8, 32, "mx_fp", 8, "mx_fp", 32)),
        ("FP8_DYNAMIC", (8, -1, "fp", 8, "fp", -1)),
        ("FP8_BLOCK", (8, [128, 128], "fp", 8, "fp", 128)),
        ("W8A8", (8, -1, "int", 8, "int", -1)),
    ],
)
def test_auto_rounds_configs(name, keys, saved):
    names = "bits", "group_size", "data_type", "act_bits", "act_data_type", "act_group_size"
    config = AUTO_ROUND | dict(zip(names, keys, strict=True)) | {"static_kv_dtype": "fp8"}
    model = saved(hidden_size=128, head_dim=64)
    plan = bitlathe.plan(model, recipe=config)
    assert plan.schemes == bitlathe.plan(model, scheme=name).schemes
    assert (plan.recipe.algorithm, plan.recipe.kv_cache) == ("autoround", KV_CACHES["fp8"])


def test_an_auto_round_layer_inherits_the_type(llama):
    whole = {"bits": 4, "group_size": 32, "data_type": "mx_fp", "act_bits": 4}
    config = AUTO_ROUND | whole | {"extra_config": {"mlp": {"bits": 8, "act_bits": 8}}}
    plan = bitlathe.plan(llama, recipe=config)
    assert plan.schemes == [bitlathe.plan(llama, scheme=n).main_scheme for n in ("MXFP4", "MXFP8")]


def test_a_static_range_is_the_calibration_maximum(llama, run):
    model, seen = tiny.build(), []
    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    cache = model(DATA["dataset"], use_cache=True).cache
    stored = tensors(run(llama, scheme="FP8", kv_cache="fp8", **DATA).output)
    peaks = {"mlp.down_proj.input": seen[0], "self_attn.k": cache.layers[0].keys.abs().max()}
    for name, peak in peaks.items():
        assert float(stored[f"model.layers.0.{name}_scale"]) == pytest.approx(
            float(peak) / 448, rel=1e-4
        )


@pytest.mark.parametrize("observer", ["percentile", "mse"])
def test_an_observer_resists_a_rare_outlier(observer, own_llama, run):
    def plant(stored):
        stored["model.embed_tokens.weight"][270, 0] = 1e3
        stored["model.layers.0.input_layernorm.weight"][0] = 2

    edit_tensors(own_llama, plant)
    rows = tiny.token_rows(64)
    rows[0, -1] = 270
    inputs = {"num_bits": 6, "strategy": "tensor"}
    options = {"recipe": spelled_out(PER_CHANNEL, inputs), "dataset": rows, "seqlen": 48}
    plain, robust = (run(own_llama, range_observer=o, **options) for o in ("minmax", observer))
    name = "model.layers.0.self_attn.q_proj.input_scale"
    assert tensors(robust.output)[name] < 0.6 * tensors(plain.output)[name]
    assert divergence(robust) < 0.8 * divergence(plain)


class Samples(Statistics):
    def __init__(self):
        self.totals, self.seen = {}, []

    def add(self, sample):
        self.seen.append(sample)


def test_an_algorithm_sees_rounded_inputs_and_a_float_reference(llama, run):
    class Spy:
        @hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self, block):
            for stage in block.stages():
                watched = {group: Samples() for group in stage.groups}
                stage.feed(watched, reference=True)
                for group, samples in watched.items():
                    seen[tuple(layer.name.rpartition(".")[2] for layer in group)] = samples.seen[0]

    seen = {}
    rules = "k_proj:scheme=W8A16"
    run(llama, algo="lathe", scheme="FP8", layer=rules, force=True, listeners=[Spy()])
    rounded, unrounded = seen["q_proj", "v_proj"], seen["k_proj",]
    assert len(rounded.inputs.unique()) <= len(E4M3.levels) < len(unrounded.inputs.unique())
    assert len(rounded.reference_inputs.unique()) > 1000


def test_lathe_makes_up_for_the_inputs_rounding(own_llama, run):
    def correlate(stored):  # so that one input tells something of another's noise
        table = stored["model.embed_tokens.weight"]
        table.copy_(table[:, :4] @ table[:4])

    edit_tensors(own_llama, correlate)
    recipe = spelled_out(PER_CHANNEL, {"num_bits": 3, "strategy": "token", "dynamic": True})
    data = {"dataset": tiny.token_rows(64), "nsamples": 64, "batch_size": 16}
    repaired = run(own_llama, recipe=recipe, algo="lathe", **data)
    assert divergence(repaired) < 0.8 * divergence(run(own_llama, recipe=recipe))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llava"])
def test_eval_scores_what_load_gives(family, saved, run):
    result = run(saved(family), scheme="FP8", kv_cache="fp8", **DATA)
    rows = tiny.token_rows(8, 48, seed=5)
    models = tiny.build(family), bitlathe.load(result.output, device="cpu")
    p, q = (model(input_ids=rows).logits[:, :-1].log_softmax(-1) for model in models)
    expected = float((p.exp() * (p - q)).sum(-1).mean())
    assert divergence(result) == pytest.approx(expected, rel=0.02)
    assert divergence(result) > 1.5 * divergence(run(saved(family), scheme="FP8A16"))


@pytest.mark.parametrize(("name", "shape"), [("fp8", (1,)), ("FP8_per_head", (2, 1, 1))])
def test_the_cache_alone(name, shape, saved, tmp_path, readers):
    source = saved(num_key_value_heads=2)
    options = {"kv_cache": name, "device": "cpu", "quiet": True, **DATA}
    result = bitlathe.quantize(source, tmp_path / "out", **options)
    before, after = tensors(source), tensors(result.output)
    assert all(torch.equal(tensor, after.pop(key)) for key, tensor in before.items())
    assert {(key[-7:], scale.shape) for key, scale in after.items()} == {
        ("k_scale", shape),
        ("v_scale", shape),
    }
    assert 1e-5 < result.quality.kl_divergence < 0.01
    assert readers.fault(result) is None

    # A real cache gets the rounded keys, so decoding gives what one pass gives.
    model, ids = bitlathe.load(result.output, device="cpu"), tiny.token_rows(1, 8)
    first = model(ids[:, :-1], use_cache=True)
    assert len(first.cache.layers[0].keys[:, 0].unique()) < 128
    stepped = model(ids[:, -1:], cache=first.cache).logits[0, -1]
    torch.testing.assert_close(stepped, model(ids).logits[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next", "deepseek_v3"])
def test_the_cache_beside_integer_weights(family, saved, run, readers):
    result = run(saved(family), bits=4, kv_cache="fp8", **DATA)
    assert result.plan.quantized and result.format == "compressed_tensors"
    assert readers.fault(result) is None


def test_a_recipes_cache_is_honoured_until_a_flag_says_none(llama):
    recipe = modifier(scheme="W8A8", kv_cache_scheme=FP8 | {"strategy": "attn_head"})
    assert bitlathe.plan(llama, recipe=recipe).recipe.kv_cache == KV_CACHES["fp8_per_head"]
    assert bitlathe.plan(llama, recipe=recipe, kv_cache="none").recipe.kv_cache is None
    assert not bitlathe.plan(llama, recipe=modifier(kv_cache_scheme=FP8)).quantized


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"kv_cache": "int4"}, "not among fp8, fp8_per_head, none"),
        ("llama", {"kv_cache": "fp8", "format": "auto_round"}, "cannot hold a quantized KV"),
        ("llama", {"recipe": modifier(kv_cache_scheme=STATIC_INT8)}, "No server keeps"),
        ("deepseek_v3", {"kv_cache": "fp8_per_head"}, "no separate heads"),
        ("llama", {"scheme": "W8A8", "range_observer": "mse"}, "no effect"),
    ],
    ids=str,
)
def test_refusals(family, options, words, saved):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(saved(family), **options)
