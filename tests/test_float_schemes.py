"""FP8, NVFP4, MX and rounded inputs, against compressed-tensors' own decoders and loader."""

import pytest
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from configs import modifier
from outputs import Recorder, divergence, edit_tensors, files, tensors
from their_checkpoints import write
from transformers import AutoModelForCausalLM

import bitlathe
from bitlathe.contracts import GridLimits, QuantizedWeight, Scheme
from bitlathe.errors import RecipeError
from bitlathe_compressed_tensors import _arguments, _config, _weights
from bitlathe_compressed_tensors._types import NUMBER_TYPES, PRESETS

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
WIDE_EXPERTS = {**WIDE, "moe_intermediate_size": 256}
DATA = {"dataset": tiny.token_rows(32), "nsamples": 32, "seqlen": 48, "batch_size": 16}
Q = "model.layers.0.self_attn.q_proj"


def rounded(scheme, **options):
    """The options of a run by rtn, which takes data only for static ranges."""
    inputs = PRESETS[scheme].inputs
    return {"scheme": scheme, **(DATA if inputs and inputs.static else {}), **options}


@pytest.mark.parametrize("name", NUMBER_TYPES)
def test_their_decoder_agrees_on_every_code(name):
    kind = NUMBER_TYPES[name]
    bits = 4 if name.endswith("fp4") else 8
    scheme = Scheme(bits, (kind.group_sizes or [32])[0], bool(kind.levels), name)
    limits = GridLimits(torch.float32, signed_scales=False, number_types=(kind,))
    torch.manual_seed(0)
    weight = torch.randn(160, 256) * torch.logspace(-4, 0, 160)[:, None]
    grid = limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme)
    codes = torch.arange(160 * 256).view(160, 256) % len(kind.levels or range(256))
    ours = QuantizedWeight(codes.byte(), grid, scheme)

    theirs = QuantizationScheme(targets=[], weights=_arguments.weight_arguments(scheme))
    storages = [_config.storage_format(scheme)] + ["int-quantized"] * (not kind.levels)
    for storage in storages:
        stored = _weights.pack(ours, limits, storage == _config.IN_WORDS)
        decoded = BaseCompressor.get_value_from_registry(storage).decompress(stored, theirs)
        assert torch.equal(decoded["weight"].float(), ours.dequantize())


@pytest.mark.parametrize("name", sorted(set(PRESETS) - {"FP8A16", "FP8_STATIC"}))
def test_the_presets_are_theirs(name, saved):
    plan = bitlathe.plan(saved(**WIDE), scheme=name)
    (group,) = _config.write_config(plan)["config_groups"].values()
    ours, theirs = QuantizationScheme(**group), preset_name_to_scheme(name, ["Linear"])
    for section in ("weights", "input_activations"):
        dumps = [
            (own := getattr(each, section)) and own.model_dump(exclude={"observer", "zp_dtype"})
            for each in (ours, theirs)
        ]
        assert dumps[0] == dumps[1]
    from_recipe = bitlathe.plan(saved(**WIDE), recipe=modifier(scheme=name, ignore="lm_head"))
    assert from_recipe.schemes == plan.schemes
    assert plan.recipe.format == "compressed_tensors"


@pytest.mark.parametrize("name", PRESETS)
def test_transformers_agrees_with_load(name, saved, run, readers):
    assert readers.fault(run(saved(**WIDE), **rounded(name))) is None


@pytest.mark.parametrize("name", PRESETS)
def test_the_verdict_on_experts_holds(name, saved, run, readers):
    readers.check_verdict(run(saved("qwen3_moe", **WIDE_EXPERTS), force=True, **rounded(name)))


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "NVFP4", "layer": "self_attn:scheme=FP8_DYNAMIC", **DATA},
        {"scheme": "FP8", "layer": ["mlp:scheme=W4A16", "o_proj:scheme=UNQUANTIZED"], **DATA},
        {"layer": "down_proj:scheme=W8A8", "lm_head": True},
        {"scheme": "FP8", "lm_head": True, **DATA},
    ],
    ids=["two floats", "integers too", "a rule alone", "the head"],
)
def test_mixed_schemes_load_and_repeat(options, llama, run, readers):
    result = run(llama, **options)
    assert readers.fault(result) is None
    data = {"dataset": DATA["dataset"]} if "dataset" in options else {}
    assert files(run(llama, recipe=result.output, **data).output) == files(result.output)


def test_an_integer_rule_does_not_inherit_a_float_types_groups(llama):
    plan = bitlathe.plan(llama, scheme="NVFP4", layer="mlp:scheme=W4A16")
    assert str(plan.schemes[1]) == "4 bit symmetric, groups of 64"


def test_fp8_experts_beside_other_attention(saved, run, readers):
    options = {"scheme": "MXFP8A16", "layer": "experts:scheme=FP8A16"}
    assert readers.fault(run(saved("qwen3_moe"), **options)) is None


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "W8A8", "W4AFP8", "NVFP4", "MXFP4"])
def test_every_algorithm_beats_rounding(name, saved, run):
    model = saved(**WIDE)
    plain = divergence(run(model, **rounded(name)))
    assert divergence(run(model, algo="gptq", scheme=name, **DATA)) < plain
    assert divergence(run(model, algo="lathe", scheme=name, **DATA)) < plain
    assert divergence(run(model, algo="autoround", iters=10, scheme=name, **DATA)) < 1.05 * plain


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llava", "qwen3_vl_moe"])
@pytest.mark.parametrize("algo", ["gptq", "lathe", "autoround"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_algorithm_serves_every_scheme(name, algo, family, saved, run):
    options = {"iters": 2} if algo == "autoround" else {}
    if PRESETS[name].group_size == 128:
        family, sizes = ("qwen3_moe", WIDE_EXPERTS) if "moe" in family else ("llama", WIDE)
    else:
        sizes = {}
    model = saved(family, **sizes)
    result = run(model, algo=algo, scheme=name, kv_cache="fp8", force=True, **options, **DATA)
    plain = run(model, scheme=name, kv_cache="fp8", force=True, **DATA)
    source = tiny.build(family, **sizes)
    assert median_divergence(result, source) < 1.3 * median_divergence(plain, source)


def median_divergence(result, source):
    """A tiny mixture sends a few tokens to other experts under any rounding, which sway a mean."""
    ids = tiny.token_rows(8, 48, seed=5)
    models = source.eval(), bitlathe.load(result.output, device="cpu")
    p, q = (model(ids).logits.double().log_softmax(-1) for model in models)
    return float((p.exp() * (p - q)).sum(-1).median())


@pytest.mark.parametrize(("family", "algo"), [("qwen3_moe", "lathe"), ("llava", "rtn")])
def test_static_ranges_resume_to_the_same_bytes(family, algo, saved, run, tmp_path):
    options = {"scheme": "NVFP4", "kv_cache": "fp8_per_head", "algo": algo, **DATA}
    with pytest.raises(KeyboardInterrupt):
        run(saved(family), tmp_path / "out", listeners=[Recorder(1)], **options)
    resumed = run(saved(family), tmp_path / "out", max_memory=0, **options)
    assert files(resumed.output) == files(run(saved(family), **options).output)


@pytest.mark.parametrize(
    ("name", "weights", "inputs"),
    [
        ("NVFP4", "weight_global_scale", "input_global_scale"),
        ("FP8", "weight_scale", "input_scale"),
    ],
)
def test_what_servers_fuse_shares_its_scales(name, weights, inputs, saved, run):
    stored = tensors(run(saved("qwen3_moe"), algo="gptq", scheme=name).output)

    def distinct(suffix, *names):
        return len({float(stored[f"model.layers.0.{n}_proj.{suffix}"]) for n in names})

    attention = "self_attn.q", "self_attn.k", "self_attn.v"
    assert distinct(weights, *attention) == distinct(inputs, *attention) == 1
    assert distinct(weights, "mlp.experts.1.gate", "mlp.experts.1.up") == 1
    assert distinct(inputs, "mlp.experts.0.gate", "mlp.experts.3.up") == 1
    assert distinct(inputs, "mlp.experts.0.down", "mlp.experts.3.down") == 1
    assert distinct(inputs, "self_attn.q", "self_attn.o", "mlp.experts.0.down") == 3


def test_fp8_by_rounding_runs_no_forward_pass(llama, run, monkeypatch):
    monkeypatch.delattr("bitlathe._engine.runner.Runner.start")
    assert run(llama, scheme="FP8_DYNAMIC").calibration_tokens == 0


@pytest.mark.parametrize(("name", "wider"), [("NVFP4", "FP8_DYNAMIC"), ("NVFP4A16", "FP8A16")])
def test_a_budget_chooses_between_four_and_eight_bits(name, wider, llama, run, readers):
    result = run(llama, scheme=name, target_bits=6.5, **DATA)
    offered = [bitlathe.plan(llama, scheme=each).main_scheme for each in (name, wider)]
    assert set(result.plan.schemes) == set(offered)
    assert 5.5 < result.plan.bits_per_weight <= 6.5
    assert divergence(result) < 0.8 * divergence(run(llama, **rounded(name)))
    assert readers.fault(result) is None


def test_the_plan_says_which_cards_run_it(llama, saved):
    def remarks(model=llama, **options):
        plan = bitlathe.plan(model, **options)
        return {r.name: r.refusal or "; ".join(r.remarks) for r in plan.runtimes}

    cards = "natively from Blackwell (B200), with 16-bit inputs from Turing"
    assert cards in remarks(scheme="NVFP4")["vLLM"]
    assert "natively from Ada" in remarks(scheme="FP8")["SGLang"]
    assert "Hopper (H100) alone" in remarks(saved(**WIDE), scheme="W4AFP8")["vLLM"]
    assert "no kernel" in remarks(saved(**WIDE), scheme="W4AFP8")["SGLang"]
    assert "do not fill blocks" in remarks(saved(**WIDE), scheme="FP8_BLOCK")["vLLM"]
    assert "drops the global scale" in remarks(saved("qwen3_moe"), scheme="NVFP4")["transformers"]


@pytest.mark.parametrize("name", ["FP8_BLOCK", "W4A8"])
def test_a_shape_that_does_not_fit_has_ways_out_that_work(name, llama):
    with pytest.raises(RecipeError, match=r"q_proj \(width 64, groups of 128\)") as error:
        bitlathe.plan(llama, scheme=name)
    flag, _, values = str(error.value).partition("values of --")[2].partition(" fit every layer: ")
    for value in values.rstrip(".").split(", "):
        assert not bitlathe.plan(llama, **{"scheme": name, flag.replace("-", "_"): value}).problems


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "FP8", "format": "auto_gptq"}, "auto_gptq cannot hold.*compressed_tensors"),
        ({"scheme": "W8A8", "format": "gguf"}, "quantized activations.*compressed_tensors"),
        ({"scheme": "FP7"}, "FP7 is not.*NVFP4A16"),
        ({"scheme": "NVFP4", "group_size": 32}, "groups of 32"),
        ({"scheme": "FP8", "asym": True}, "asymmetric fp8"),
        ({"scheme": "FP8", "bits": 4}, "4-bit fp8"),
        ({"scheme": "FP8", "target_bits": 6}, "fixes the size"),
        ({"scheme": "UNQUANTIZED"}, "nothing to quantize"),
    ],
    ids=str,
)
def test_refusals(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **options)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda t: t[f"{Q}.weight"].view(torch.uint8)[0, 0].fill_(0x7F), "Weights are NaN"),
        (lambda t: t[f"{Q}.input_scale"].zero_(), "static scale is zero"),
        (lambda t: t.pop(f"{Q}.input_scale"), "input_scale is missing"),
        (lambda t: t.pop(f"{Q}.weight_scale"), "weight_scale is missing"),
        (lambda t: t.update({f"{Q}.weight": t[f"{Q}.weight"].float()}), "but not packed"),
    ],
    ids=["NaN", "zero", "no range", "no scale", "float"],
)
def test_verify_finds_damage(damage, words, llama, run):
    output = run(llama, **rounded("FP8")).output
    edit_tensors(output, damage)
    assert words in " ".join(bitlathe.verify(output).problems)


def test_converting_keeps_everything_or_says_what_goes(llama, run, tmp_path):
    start = run(llama, **rounded("NVFP4", kv_cache="fp8")).output
    again = bitlathe.convert(start, tmp_path / "a", format="compressed_tensors", quiet=True)
    assert files(again.output)["model.safetensors"] == files(start)["model.safetensors"]
    with pytest.raises(RecipeError, match="cannot hold"):
        bitlathe.convert(start, tmp_path / "b", format="auto_round", lossy=True, quiet=True)

    start = run(llama, scheme="W8A8", kv_cache="fp8", **DATA).output
    with pytest.raises(RecipeError, match=r"not the rounding of activations.*--lossy"):
        bitlathe.convert(start, tmp_path / "c", format="auto_round", quiet=True)
    bare = bitlathe.convert(start, tmp_path / "c", format="auto_round", lossy=True, quiet=True)
    assert not any(name.endswith("k_scale") for name in tensors(bare.output))


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "W8A8", "W4A8", "NVFP4", "MXFP4", "MXFP8"])
def test_a_checkpoint_written_by_their_library(name, saved, tmp_path):
    source = saved(**WIDE)
    theirs = write(source, tmp_path / "theirs", name)
    assert bitlathe.verify(theirs).problems == []
    rows = tiny.token_rows()
    quality = bitlathe.evaluate(theirs, source=source, dataset=rows, seqlen=48, device="cpu")
    assert 0 < quality.kl_divergence < 0.2

    ours = bitlathe.convert(theirs, tmp_path / "ours", format="compressed_tensors", quiet=True)
    before, after = (bitlathe.load(f, device="cpu")(rows).logits for f in (theirs, ours.output))
    assert torch.equal(before, after)

    reference = AutoModelForCausalLM.from_pretrained(theirs)
    reference.hf_quantizer.compressor.decompress_model(reference)
    for key, weight in bitlathe.load(theirs, device="cpu").named_parameters():
        expected = reference.get_parameter(key).float()
        torch.testing.assert_close(weight, expected, rtol=2**-8, atol=0)  # it may be bfloat16
