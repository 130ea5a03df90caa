"""Number types are data: every algorithm serves each, with no code of its own for any."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from outputs import Recorder, divergence, files, tensors
from strangers import ALGORITHM

import bitlathe
from bitlathe.contracts import Grid, GridLimits, QuantizedWeight
from bitlathe.errors import PluginError, RecipeError
from bitlathe.manifest import NumberType
from bitlathe.testing import checks
from bitlathe.testing._packers import declared_schemes
from bitlathe_mse import MseOptions, _any_type
from bitlathe_mse._observer import Mse

pytestmark = pytest.mark.usefixtures("outsiders")
NAMES = ["table", "affine", "fp8_block", "fp8_tensor", "nvfp4", "mxfp4", "q4_k", "q3_k"]
DATA = {"dataset": tiny.token_rows(32), "nsamples": 32, "batch_size": 16}


def scheme_and_limits(name):
    from bitlathe_everything import MANIFEST

    able = MANIFEST.capabilities
    scheme = next(s for s in declared_schemes(able) if s.number_type == name)
    return scheme, GridLimits(number_types=able.number_types)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=10)
@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-3, 1, 30]))
def test_a_covering_grid_is_storable_and_clips_nothing(name, seed, size):
    scheme, limits = scheme_and_limits(name)
    weight = size * torch.randn(50, 128, generator=torch.Generator().manual_seed(seed))
    weight[0], weight[1] = 0, weight[1].abs()
    grid = limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme)
    assert grid.equal(limits.fit(grid, scheme))
    errors = QuantizedWeight.nearest(weight, grid, scheme).dequantize() - weight
    widest_gap = 1 if grid.levels is None else grid.levels.diff().max()
    assert (scheme.grouped(errors).abs().amax(-1) <= 1.01 * widest_gap * grid.scales.abs()).all()
    assert Grid.cat(grid.split([7, 43])).equal(grid)


@pytest.mark.parametrize("name", NAMES)
def test_the_search_beats_min_max_by_both_kernels(name, monkeypatch):
    torch.manual_seed(0)
    (scheme, limits), weight = scheme_and_limits(name), torch.randn(50, 128)

    def error(grid):
        return float(QuantizedWeight.nearest(weight, grid, scheme).dequantize().dist(weight))

    compiled = error(Mse(MseOptions()).bitlathe_observe(weight, scheme, limits, None))
    monkeypatch.setattr(_any_type, "errors_compiled", _any_type.errors_in_torch)
    in_torch = error(Mse(MseOptions()).bitlathe_observe(weight, scheme, limits, None))
    assert compiled == pytest.approx(in_torch, rel=1e-4)
    assert compiled < error(limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme))


@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_beats_rounding(name, llama, run):
    options = {"format": "everything", "number_type": name}
    plain = divergence(run(llama, **options))
    assert divergence(run(llama, algo="gptq", **options, **DATA)) < 0.9 * plain
    assert divergence(run(llama, algo="lathe", **options, **DATA)) < 0.9 * plain
    assert divergence(run(llama, algo="autoround", iters=15, **options, **DATA)) < plain


@pytest.mark.parametrize("name", ["nvfp4", "q4_k"])
def test_a_warm_start_on_experts_resumes_to_the_same_bytes(name, saved, run, tmp_path):
    options = {"format": "everything", "number_type": name}
    options |= {"algo": "autoround", "iters": 4, "warm_start": True}
    with pytest.raises(KeyboardInterrupt):
        run(saved("qwen3_moe"), tmp_path / "out", listeners=[Recorder(1)], **options)
    resumed = run(saved("qwen3_moe"), tmp_path / "out", **options)
    assert files(resumed.output) == files(run(saved("qwen3_moe"), **options).output)


@pytest.mark.parametrize("algo", ["rtn", "gptq"])
def test_fused_layers_share_a_scale_and_others_do_not(algo, saved, run):
    result = run(saved("qwen3_moe"), algo=algo, format="everything", number_type="nvfp4")
    stored = tensors(result.output)

    def outer(*names):
        return {float(stored[f"model.layers.0.{name}_proj.outer_scales"]) for name in names}

    assert len(outer("self_attn.q", "self_attn.k", "self_attn.v")) == 1
    assert len(outer("mlp.experts.1.gate", "mlp.experts.1.up")) == 1
    assert len(outer("self_attn.q", "self_attn.o", "mlp.experts.0.up", "mlp.experts.1.up")) == 4


def test_types_mix_by_layer_and_the_record_repeats(llama, run):
    rule = "self_attn:number_type=fp8_block,bits=8,group_size=32"
    result = run(llama, format="everything", number_type="nvfp4", layer=rule)
    assert [str(scheme) for scheme in result.plan.schemes] == [
        "8 bit fp8_block, groups of 32",
        "4 bit nvfp4, groups of 16",
    ]
    assert files(run(llama, recipe=result.output).output) == files(result.output)


def test_a_checkpoint_converts_only_to_a_format_with_its_type(llama, run, tmp_path):
    output = run(llama, format="everything", number_type="q4_k").output
    again = bitlathe.convert(output, tmp_path / "again", format="everything", quiet=True).output
    assert files(again)["model.safetensors"] == files(output)["model.safetensors"]
    with pytest.raises(RecipeError, match="cannot hold the number type q4_k"):
        bitlathe.convert(output, tmp_path / "other", format="auto_gptq", quiet=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algo": "descent"}, "algorithm 'descent' does not understand the number type table.*rtn"),
        ({"algo": "hqq"}, "algorithm 'hqq' does not understand .* needs levels"),
        ({"format": "auto_round", "group_size": 32}, "hold the number type table.*everything"),
        ({"bits": 3}, "3-bit table weights"),
        ({"asym": True}, "asymmetric table weights"),
        ({"number_type": "affine", "asym": False}, "cannot hold symmetric affine"),
        ({"number_type": "nvfp4", "group_size": 32}, "groups of 32"),
        ({"number_type": "nosuch"}, "number type nosuch"),
    ],
)
def test_refusals(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **{"format": "everything", "number_type": "table", **options})


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("mxfp4", "result.grid.scales.mul_(1.5)", "mxfp4 cannot store"),
        ("mxfp4", "result.codes.fill_(15)", "values up to 14"),
        ("q4_k", "result.grid.outer_offsets[:, 0] *= 2", "q4_k cannot store"),
        ("nvfp4", "", "layers fused with it do not share"),
    ],
)
def test_a_result_that_cannot_be_stored_is_the_algorithms_fault(
    name, fault, words, install, llama, tmp_path
):
    code = ALGORITHM.replace("FAULT", fault).replace("=Own,", "=Own, features=GRID_FEATURES,")
    install("algorithm", "own", code)
    options = {"algo": "own", "format": "everything", "number_type": name}
    with pytest.raises(PluginError, match=f"algorithm 'own' failed.*{words}"):
        bitlathe.quantize(llama, tmp_path / "out", quiet=True, **options)


@pytest.mark.parametrize(
    "fields", [{"levels": (1.0, -1.0)}, {"levels": (0.0, 1.0)}, {"outer_block": (1, 64)}]
)
def test_a_senseless_type_is_refused(fields):
    with pytest.raises(ValueError, match="odd"):
        NumberType(name="odd", **fields)


def test_the_packers_suite_covers_every_type():
    for title, check in checks("everything").items():
        if not title.startswith("its manifest"):
            check()
