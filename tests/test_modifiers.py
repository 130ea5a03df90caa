"""llm-compressor recipes with several modifiers, in today's spelling and in older ones."""

import pytest
import tiny
import torch
from configs import group
from outputs import divergence, files, tensors

import bitlathe
from bitlathe.errors import RecipeError

DATA = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48}
ATTENTION, MLP = "re:.*self_attn", r"re:.*mlp\..*proj$"
ALL = {"config_groups": {"all": group(["Linear"])}, "ignore": ["lm_head"]}
QKV = ["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"]


def recipe(**modifiers):
    return {"a_stage": {"some_modifiers": modifiers}}


def algorithms(plan):
    """By the name of each layer in the first block."""
    methods = plan.recipe.methods
    return {
        layer.spec.name.rpartition(".")[2]: layer.scheme
        and (methods[layer.method] if layer.method else plan.recipe).algorithm
        for layer in plan.layers
        if layer.spec.block == "model.layers.0"
    }


def test_rounding_for_attention_and_gptq_for_the_mlp(llama, run, readers):
    attention = {"config_groups": {"a": group([ATTENTION])}, "ignore": [MLP]}
    mlp = {"scheme": "W8A8", "targets": [MLP], "ignore": [ATTENTION], "dampening_frac": 0.05}
    both = {"one_stage": {"a_modifiers": {"QuantizationModifier": attention}}}
    both["two_stage"] = {"b_modifiers": [{"GPTQModifier": mlp}]}
    result = run(llama, recipe=both, **DATA)
    assert [algorithms(result.plan)[n] for n in ("q_proj", "up_proj")] == ["rtn", "gptq"]
    assert readers.fault(result) is None

    stored = tensors(result.output)
    rounded = tensors(run(llama, recipe=both, algo="rtn").output)
    same = {name for name in stored if torch.equal(stored[name], rounded[name])}
    assert "model.layers.1.self_attn.o_proj.weight_packed" in same
    assert "model.layers.1.mlp.up_proj.weight" not in same
    again = run(llama, recipe=result.output, dataset=DATA["dataset"])
    assert files(again.output) == files(result.output)


def test_a_flag_gives_some_layers_another_algorithm(llama, run):
    result = run(llama, layer="down_proj:algo=gptq", damp=0.5, **DATA)
    assert result.plan.recipe.methods["gptq"].options["damp"] == 0.5
    assert divergence(result) < divergence(run(llama))
    plan = bitlathe.plan(llama, layer="down_proj:algo=autoround", iters=7)
    assert (plan.recipe.algorithm, plan.recipe.methods["autoround"].options["iters"]) == (
        "lathe",
        7,
    )
    with pytest.raises(RecipeError, match="share a scale"):
        bitlathe.plan(llama, scheme="NVFP4", layer="q_proj:algo=rtn")


def test_a_later_modifier_wins_and_an_earlier_one_keeps_what_it_ignores(llama):
    later = ALL | {"ignore": ["lm_head", "re:.*o_proj"], "iters": 2}
    plan = bitlathe.plan(llama, recipe=recipe(QuantizationModifier=ALL, AutoRoundModifier=later))
    assert set(algorithms(plan).values()) == {"rtn", "autoround"}
    assert algorithms(plan)["o_proj"] == "rtn" and not plan.quantizes_head


@pytest.mark.parametrize(("ignore", "down"), [([], "gptq"), (["re:.*down_proj"], "rtn")])
def test_gptq_takes_an_earlier_modifiers_scheme(ignore, down, llama):
    gptq = {"block_size": 64, "sequential_update": False, "ignore": ignore}
    plan = bitlathe.plan(llama, recipe=recipe(vLLMQuantizationModifier=ALL, GPTQModifier=gptq))
    assert (algorithms(plan)["q_proj"], algorithms(plan)["down_proj"]) == ("gptq", down)
    assert plan.main_scheme.group_size == 32 and plan.recipe.options["block_size"] == 64
    assert not plan.quantizes_head


@pytest.mark.parametrize(
    "modifiers",
    [
        {"AWQModifier": {"duo_scaling": "both", "n_grid": 5}, "QuantizationModifier": ALL},
        {"AWQModifier": ALL | {"offload_device": "cpu"}},
        {"AWQModifier": {"bits": 4, "group_size": 32, "symmetric": True, "ignore": "lm_head"}},
        {"AWQModifier": {"bits": 4, "group_size": 32}, "QuantizationModifier": ALL},
    ],
    ids=["today", "scheme inside", "bits inside", "both"],
)
def test_each_spelling_of_awq(modifiers, llama):
    plan = bitlathe.plan(llama, recipe=recipe(**modifiers))
    assert [step.name for step in plan.recipe.steps] == ["awq"]
    assert set(algorithms(plan).values()) == {"rtn"}
    assert list(map(str, plan.schemes)) == ["4 bit symmetric, groups of 32"]


def test_autoawqs_config_runs_awq(llama, run, readers):
    config = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    result, name = run(llama, recipe=config, **DATA), "model.layers.0.input_layernorm.weight"
    assert not torch.equal(tensors(result.output)[name], tensors(llama)[name])
    assert result.format == "auto_awq" and readers.fault(result) is None


@pytest.mark.parametrize(
    "first",
    [
        {"SmoothQuantModifier": {"mappings": [[QKV, "re:.*input_layernorm"]]}},
        {"LogarithmicEqualizationModifier": {"ignore": ["re:.*post_attention_layernorm"]}},
        {
            "AWQModifier": {
                "mappings": [{"smooth_layer": "re:.*input_layernorm$", "balance_layers": QKV}]
            }
        },
    ],
    ids=lambda modifiers: next(iter(modifiers)),
)
def test_mappings_and_ignore_are_honoured(first, llama, run):
    stored = tensors(run(llama, recipe=recipe(**first, QuantizationModifier=ALL), **DATA).output)
    changed = {n for n, t in tensors(llama).items() if n in stored and not stored[n].equal(t)}
    assert changed and all(name.endswith("input_layernorm.weight") for name in changed)


def test_a_mapping_that_cannot_hold_is_named(llama, run):
    def with_mappings(*mappings):
        return recipe(SmoothQuantModifier={"mappings": list(mappings)}, QuantizationModifier=ALL)

    wrong = with_mappings([["re:.*down_proj"], "re:.*gate_proj"], [["re:.*fc2"], "re:.*fc1"])
    result = run(llama, recipe=wrong, **DATA)
    assert any("gate_proj) would change the output" in note for note in result.notes)
    assert any("matches nothing" in note for note in result.plan.notes)
    with pytest.raises(RecipeError, match="None of the mappings"):
        bitlathe.plan(llama, recipe=with_mappings([["re:.*fc2"], "re:.*fc1"]))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"scheme": {"W8A8": ["Linear"]}}, "8 bit symmetric, per channel; inputs"),
        ({"scheme": {"weights": {"strategy": "channel"}}, "targets": "Linear"}, "8 bit"),
        ({"config_groups": {"g": {"weights": {}}}}, "8 bit int_tensor"),
        ({"config_groups": {"FP8_DYNAMIC": ["Linear"]}, "dampening_frac": None}, "8 bit fp8"),
    ],
    ids=str,
)
def test_fields_left_to_their_defaults(fields, expected, llama):
    plan = bitlathe.plan(llama, recipe={"quant_modifiers": {"GPTQModifier": fields}})
    assert str(plan.main_scheme).startswith(expected)


def test_observers_by_group_and_by_modifier(own_llama, run):
    groups = {"a": group([ATTENTION], observer="mse"), "b": group([MLP], observer="minmax")}
    plan = bitlathe.plan(own_llama, recipe=recipe(QuantizationModifier={"config_groups": groups}))
    assert (plan.recipe.observer, plan.recipe.methods["rtn"].observer) == ("mse", "minmax")

    weighted = ALL | {"weight_observer": "imatrix_mse"}
    result = run(
        own_llama, recipe=recipe(IMatrixGatherer={}, QuantizationModifier=weighted), **DATA
    )
    assert (result.plan.recipe.algorithm, result.plan.recipe.observer) == ("imatrix", "mse")
    assert divergence(result) < divergence(run(own_llama, recipe=recipe(QuantizationModifier=ALL)))


def test_a_modifier_for_the_cache_alone_beside_another(llama):
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    plan = bitlathe.plan(llama, recipe=recipe(GPTQModifier=ALL, QuantizationModifier=cache))
    assert plan.recipe.kv_cache and set(algorithms(plan).values()) == {"gptq"}


@pytest.mark.parametrize(
    ("modifiers", "words"),
    [
        ({"SparseGPTModifier": {}, "GPTQModifier": ALL}, "does not prune, as SparseGPTModifier"),
        ({"OutputDistillationModifier": {}}, "no installed plugin provides"),
        ({"SpinQuantModifier": {"learnable": True}, "GPTQModifier": ALL}, "learned rotations"),
        ({"QuIPModifier": {"rotations": "w"}, "GPTQModifier": ALL}, "unknown rotation w"),
        ({"SmoothQuantModifier": {}}, "Give the weights a --scheme"),
        ({"GPTQModifier": {}}, "no scheme for weights"),
    ],
    ids=str,
)
def test_what_is_still_refused(modifiers, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, recipe=recipe(**modifiers))


@pytest.mark.parametrize(
    "modifiers",
    [
        {"QuantizationModifier": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}},
        {"SpinQuantModifier": {}},
    ],
    ids=["cache", "step"],
)
def test_a_flag_gives_a_scheme_to_a_recipe_without_one(modifiers, llama):
    plan = bitlathe.plan(llama, recipe=recipe(**modifiers), scheme="FP8_DYNAMIC")
    assert len(plan.quantized) == 14 and (plan.recipe.kv_cache or plan.recipe.steps)


def test_older_keys_and_python_tags(llama, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("""
a_stage:
  b_modifiers:
    GPTQModifier:
      percdamp: 0.1
      config_groups:
        all:
          weights:
            type: !!python/object/apply:some.module.QuantizationType [int]
            group_size: 32
            actorder: group
          input_activations: {strategy: token, dynamic: true}
""")
    options = bitlathe.plan(llama, recipe=path).recipe.options
    assert (options["damp"], options["actorder"]) == (0.1, "static")
