"""awq, smoothquant and rotate: they change no logit, and they help."""

import json

import pytest
import tiny
import torch
from compressed_tensors.transform import TransformConfig, apply_transform_config
from configs import modifier
from hypothesis import given, settings
from hypothesis import strategies as st
from outputs import Recorder, divergence, edit_tensors, files, tensors
from readers import llama_cpp_error
from test_families import FAMILIES, MULTIMODAL
from transformers import AutoModelForCausalLM

import bitlathe
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_rotate._orthogonal import Orthogonal

DATA = {"dataset": tiny.token_rows(16), "nsamples": 16, "seqlen": 48, "batch_size": 16}
NORMS_AFTER_LAYERS = ["gemma3_text", "gemma3"]


class Unrounded:
    """Notes what the algorithm was given, to put it back in place of the rounded weights."""

    def __init__(self):
        self.weights = {}

    @hookimpl(tryfirst=True)
    def bitlathe_quantize_block(self, block):
        self.weights |= {name: layer.weight.clone() for name, layer in block.layers.items()}

    def model(self, result):
        model = bitlathe.load(result.output, device="cpu")
        for name, weight in self.weights.items():
            slot = result.plan.layout.layers[name].weight
            slot.view(model.get_parameter(slot.parameter)).copy_(weight)
        return model


def check_unchanged(family, source, run, **options):
    result = run(source, bits=8, force=True, listeners=[unrounded := Unrounded()], **options)
    changed = unrounded.model(result)
    original = tiny.auto_class(changed.config).from_pretrained(source)
    batches = [{"input_ids": tiny.token_rows(2, 24, seed=3)}]
    batches += [tiny.image_batch(family)] if family in MULTIMODAL else []
    for batch in batches:
        torch.testing.assert_close(
            changed(**batch).logits, original(**batch).logits, atol=3e-4, rtol=1e-3
        )
    before = dict(original.named_parameters())
    moved = [n for n, p in changed.named_parameters() if n in before and p.dist(before[n]) > 0.01]
    assert len(moved) >= 2
    return result


@pytest.mark.parametrize("step", ["smoothquant", "awq:clip=false,grid=4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rescaling_leaves_the_logits_unchanged(family, step, saved, run):
    check_unchanged(family, saved(family), run, steps=step, **DATA)


@pytest.mark.parametrize("family", FAMILIES)
def test_rotating_leaves_the_logits_unchanged_or_is_refused(family, saved, run):
    step = "rotate"
    if family in NORMS_AFTER_LAYERS:
        with pytest.raises(RecipeError, match="stream of this model cannot be rotated") as error:
            bitlathe.plan(saved(family), steps=step)
        step = str(error.value).partition("--step ")[2].rstrip(".")
    result = check_unchanged(family, saved(family), run, steps=step)
    assert ("leaves the values" in " ".join(result.plan.notes)) == (family == "qwen3_next")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_size": 96, "head_dim": 48, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("llava", {"tie_word_embeddings": True}),
        ("phi3", {}),
        ("gpt_neox", {}),
        ("gemma", {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_all_three_on_other_shapes(family, changes, saved, run, monkeypatch):
    if family not in FAMILIES:
        monkeypatch.setitem(tiny.TEXT_FAMILIES, family, {})
    steps = ["rotate", "smoothquant:method=log_equalization", "awq:clip=false,grid=4"]
    check_unchanged(family, saved(family, **changes), run, steps=steps, **DATA)


@settings(max_examples=20)
@given(odd=st.sampled_from([1, 3, 9, 15]), power=st.integers(2, 8), seed=st.integers(0, 99))
def test_a_rotation_of_any_width_is_orthogonal_and_keeps_the_mean(odd, power, seed):
    width = odd * 2**power
    rotation, values = Orthogonal(width, width, seed), torch.randn(5, width)
    rotated = rotation(values)
    torch.testing.assert_close(rotated @ rotated.T, values @ values.T, atol=1e-4 * width, rtol=0)
    torch.testing.assert_close(rotated.mean(1), values.mean(1), atol=1e-4, rtol=0)
    if width >= 256:
        assert rotation(torch.eye(width)[:8]).abs().max() < 0.2


@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_an_untied_head_loads_in_every_format(format, saved, run, readers):
    tied = saved(tie_word_embeddings=True)
    result = run(tied, steps="rotate", bits=8, format=format)
    assert "makes the file 73.7 kB larger" in " ".join(result.plan.notes)
    assert (
        result.plan.output_bytes == bitlathe.plan(tied, bits=8, format=format).output_bytes + 73728
    )
    assert readers.fault(result) is None and divergence(result) < 1e-3
    assert bitlathe.plan(tied, steps="rotate", lm_head=True).quantizes_head


def test_llama_cpp_runs_an_untied_head(saved, run, tmp_path):
    result = run(saved(tie_word_embeddings=True), steps="rotate", bits=8, format="gguf")
    assert llama_cpp_error(result.output, "lathe", tmp_path) < 0.03 and divergence(result) < 1e-3


def test_experts_are_rotated_beside_packed_embeddings(saved, run):
    assert divergence(run(saved("qwen3_moe"), steps="rotate", bits=8, format="mlx")) < 5e-3


def test_a_norm_that_adds_one_survives_bfloat16(tmp_path, run):
    model = tiny.build("gemma3_text")
    for name, parameter in model.named_parameters():
        if name.endswith("input_layernorm.weight"):
            parameter[:8] = 300
    source = tiny.save(model.bfloat16(), tmp_path / "source")
    result = run(source, steps="smoothquant:strength=1", listeners=[own := Unrounded()], **DATA)
    ids = tiny.token_rows(2, 24)
    changed, original = own.model(result)(ids).logits, model.float()(ids).logits
    assert ((changed - original).norm(dim=-1) / original.norm(dim=-1)).median() < 0.02


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    """A few channels of the stream are large, and the layers that read them make up for it."""
    folder = tiny.save(tiny.build(), tmp_path_factory.mktemp("outliers"))

    def enlarge(stored):
        stored["model.embed_tokens.weight"][:, :2] *= 20

    edit_tensors(folder, enlarge)
    return folder


@pytest.mark.parametrize(
    ("step", "options"),
    [("awq", {"bits": 4}), ("smoothquant", {"scheme": "W8A8"}), ("rotate", {"scheme": "W8A8"})],
)
def test_each_step_helps_where_there_are_outliers(step, options, with_outliers, run):
    data = {} if step == "rotate" else DATA
    plain = divergence(run(with_outliers, **options))
    assert divergence(run(with_outliers, steps=step, **options, **data)) < 0.7 * plain


def test_awq_as_an_algorithm_and_its_clipping(llama, run):
    short = run(llama, algo="awq", bits=3, **DATA)
    assert files(short.output) == files(run(llama, steps="awq", bits=3, **DATA).output)
    unclipped = run(llama, steps="awq:clip=false", bits=3, **DATA)
    assert divergence(short) < 0.95 * divergence(unclipped)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"algo": "lathe", "scheme": "NVFP4", "kv_cache": "fp8"}),
        ("gpt2", {"algo": "autoround", "iters": 3}),
        ("llama", {"algo": "gptq", "actorder": "dynamic", "format": "auto_gptq"}),
    ],
    ids=str,
)
def test_they_combine_resume_and_repeat(family, options, saved, run, tmp_path):
    options = {"steps": ["rotate", "smoothquant", "awq:grid=3"], **options, **DATA}
    with pytest.raises(KeyboardInterrupt):
        run(saved(family), tmp_path / "out", listeners=[Recorder(1)], **options)
    resumed = run(saved(family), tmp_path / "out", **options)
    again = run(saved(family), recipe=resumed.output, dataset=DATA["dataset"])
    assert files(resumed.output) == files(again.output)


@pytest.mark.parametrize(
    ("name", "rotations"), [("QuIPModifier", ["v", "u"]), ("SpinQuantModifier", ["R1", "R3", "R4"])]
)
def test_rotations_at_run_time(name, rotations, llama, run, readers):
    recipe = modifier(name, rotations=rotations, transform_block_size=32)
    recipe["some_stage"]["some_modifiers"]["GPTQModifier"] = {"scheme": "W8A8", "ignore": "lm_head"}
    result = run(llama, recipe=recipe, algo="lathe", **DATA)
    assert divergence(result) < 2e-3
    assert [r.name for r in result.plan.runtimes if not r.refusal] == ["vLLM"]
    readers.check_verdict(result)

    # Their library, told to apply only what is not folded in, gives our logits.
    config = json.loads((result.output / "config.json").read_text())["quantization_config"]
    declared = TransformConfig(**config["transform_config"])
    for group in declared.config_groups.values():
        group.apply = [each for each in group.apply if each.is_online()]
    theirs = AutoModelForCausalLM.from_pretrained(result.output, transformers_weights=None)
    ids = tiny.token_rows(2, 24)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    apply_transform_config(theirs, declared)
    ours = bitlathe.load(result.output, device="cpu")(ids).logits
    assert ((theirs(ids).logits - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.01
    matrices = {k: t for k, t in tensors(result.output).items() if k.endswith("put.weight")}
    assert matrices and all(torch.equal(theirs.get_parameter(k), t) for k, t in matrices.items())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": "rotate:online_inputs=all"}, "auto_round cannot hold rotations at run time"),
        ({"steps": "rotate:block_size=48"}, "does not divide"),
        ({"steps": "rotate:online_outputs=true,block_size=64"}, "block_size, to 32"),
        ({"steps": "rotate:residual=false,values=false"}, "rotates nothing"),
        ({"steps": "rotate:online_inputs=all,targets=nosuch"}, "finds no dense layer"),
        ({"steps": "smoothquant:alpha=1"}, "no option alpha. It has: measure, method, strength"),
        ({"steps": "smoothquant:method=log_equalization,strength=1"}, "takes no strength"),
        ({"layer": "mlp:algo=awq"}, "use --step awq"),
        ({"steps": ["rotate:online_inputs=mlp"] * 2}, "Two steps"),
    ],
    ids=str,
)
def test_refusals(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **options)


def test_a_schemes_own_step_runs_unless_the_user_or_a_data_free_algorithm_says_no(llama):
    def steps(**options):
        return [step.name for step in bitlathe.plan(llama, scheme="W8A8", **options).recipe.steps]

    assert steps() == ["smoothquant"]
    assert steps(steps="none") == steps(algo="rtn") == []
    assert steps(steps="rotate") == ["rotate"] and steps(algo="awq") == ["awq"]
