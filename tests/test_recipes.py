"""Other tools' configs keep their meaning."""

import json
import re

import configs
import pytest
import tiny
from configs import ATTENTION, AUTO_ROUND, FLOAT, MLP, group, modifier, names
from outputs import Recorder, files, packed_layers

import bitlathe
from bitlathe.contracts import Scheme
from bitlathe.errors import DataError, RecipeError

WIDE = {"hidden_size": 128, "num_attention_heads": 4}
WIDE_MOE = {**WIDE, "moe_intermediate_size": 128}
EXPERTS = [f"mlp.experts.{e}.{x}_proj" for e in range(4) for x in ("gate", "up", "down")]
GPTQ = {"bits": 4, "group_size": 32, "quant_method": "gptq"}
AWQ = {"quant_method": "awq"}
TUNED = {"autoround_version": "0.4.1"}
BLOCKS = {"block_name_to_quantize": "model.layers"}


def one_group(**weights):
    return {"config_groups": {"g": group(["re:.*mlp"], **weights)}}


def schemes(model, recipe, **options):
    plan = bitlathe.plan(model, recipe=recipe, **options)
    return {spec.name.removeprefix("model.layers."): scheme for spec, scheme in plan.quantized}


@pytest.mark.parametrize(
    ("make", "family", "sizes", "expected", "format"),
    [
        (configs.dynamic_act_order, "llama", WIDE, names(2, ATTENTION + MLP), "auto_gptq"),
        (configs.autoround_as_gptq, "llama", WIDE, names(2, ATTENTION + MLP), "auto_gptq"),
        (
            configs.routers_by_name,
            "qwen3_moe",
            WIDE_MOE,
            names(2, ATTENTION + EXPERTS),
            "auto_round",
        ),
        (
            configs.routers_by_regex,
            "qwen3_moe",
            WIDE_MOE,
            names(2, ATTENTION + EXPERTS),
            "auto_round",
        ),
        (
            configs.multimodal_mlp_only,
            "llava",
            WIDE,
            names(2, MLP, "language_model.model.layers"),
            "auto_round",
        ),
    ],
)
def test_a_pasted_config_runs_and_reloads(
    make, family, sizes, expected, format, saved, run, readers, tmp_path
):
    (tmp_path / "pasted.txt").write_text(configs.as_pasted(make(3)))
    brief = {} if make is configs.dynamic_act_order else {"iters": 2}
    result = run(
        saved(family, **sizes), recipe=tmp_path / "pasted.txt", nsamples=4, seqlen=64, **brief
    )
    assert result.plan.recipe.format == format
    assert packed_layers(result.output) == set(expected)
    assert any("entries match no layer" in note for note in result.plan.notes)
    assert readers.fault(result) is None


def test_dynamic_act_order_is_honoured_and_its_cost_is_told(saved):
    plan = bitlathe.plan(saved(**WIDE), recipe=configs.dynamic_act_order(2))
    assert plan.regroups and plan.recipe.observer == "minmax"
    assert plan.recipe.options.items() >= {"damp": 0.005, "true_sequential": False}.items()
    refusals = {runtime.name: runtime.refusal for runtime in plan.runtimes if runtime.refusal}
    assert list(refusals) == ["vLLM"] and "--actorder static" in refusals["vLLM"]


def test_flags_override_the_file(llama):
    recipe = configs.dynamic_act_order(2)
    assert set(schemes(llama, recipe, group_size=64).values()) == {Scheme(8, 64)}
    mixed = schemes(llama, recipe, group_size=64, ignore=["mlp"], layer=["o_proj:bits=4"])
    assert len(mixed) == 8 and mixed["1.self_attn.o_proj"] == Scheme(4, 64)
    plan = bitlathe.plan(llama, recipe=recipe, group_size=64, algo="lathe", format="auto_round")
    assert any("actorder" in note for note in plan.notes)


def test_autoround_keys_reach_the_run(llama):
    given = {
        "iters": 50,
        "lr": 0.02,
        "minmax_lr": 0.01,
        "gradient_accumulate_steps": 2,
        "amp": False,
        "enable_quanted_input": False,
        "enable_minmax_tuning": False,
        "scale_dtype": "torch.float32",
        "enable_norm_bias_tuning": True,
        "low_gpu_mem_usage": True,
        "nsamples": 9,
        "seqlen": 77,
    }
    recipe = bitlathe.plan(llama, recipe=AUTO_ROUND | given, group_size=32, iters=100).recipe
    assert (recipe.nsamples, recipe.seqlen, recipe.batch_size) == (9, 77, 8)
    assert recipe.offload_activations
    expected = {
        "iters": 100,
        "lr": 0.01,
        "minmax_lr": 0.005,
        "gradient_accumulate_steps": 2,
        "amp": False,
        "quantized_input": False,
        "minmax_tuning": False,
        "scale_dtype": "float32",
    }
    assert recipe.options.items() >= (expected | {"norm_bias_tuning": True}).items()
    absent = bitlathe.plan(llama, recipe=AUTO_ROUND, group_size=32).recipe
    assert (absent.nsamples, absent.seqlen, absent.options["iters"]) == (128, 2048, 200)


@pytest.mark.parametrize(
    ("fields", "actorder"),
    [
        ({}, "none"),
        ({"desc_act": True}, "dynamic"),
        ({"desc_act": True, "static_groups": True}, "static"),
    ],
)
def test_an_autogptq_config_without_a_method(fields, actorder, llama):
    recipe = {
        "bits": 3,
        "group_size": 32,
        "damp_percent": 0.1,
        "model_name_or_path": None,
        **fields,
    }
    plan = bitlathe.plan(llama, recipe=recipe)
    assert (plan.recipe.algorithm, plan.recipe.format, plan.main_scheme) == (
        "gptq",
        "auto_gptq",
        Scheme(3, 32),
    )
    assert plan.recipe.options.items() >= {"actorder": actorder, "damp": 0.1}.items()


def test_inert_and_unknown_keys_get_one_line_each(llama):
    notes = bitlathe.plan(
        llama, recipe=GPTQ | {"use_cuda_fp16": True, "dataset": "c4", "zap": 1}
    ).notes
    assert notes == [
        "Keys with no effect here: use_cuda_fp16, dataset.",
        "Unknown keys, which have no effect: zap.",
    ]


def test_each_tools_patterns_keep_their_rules(llama):
    dynamic = {r"+:.*\.1\.": {"bits": 8}, r"-:.*o_proj": {}, "down_proj": {"bits": 2}}
    found = schemes(llama, GPTQ | {"dynamic": dynamic})
    assert "1.self_attn.o_proj" not in found  # exclusions go first
    assert (found["0.mlp.down_proj"].bits, found["1.mlp.down_proj"].bits) == (
        4,
        8,
    )  # from the start

    extra = {".*down.*": {"bits": 8}, "model.layers.0.mlp.down_proj": {"bits": 2}, "attn.o": FLOAT}
    found = schemes(llama, AUTO_ROUND | {"group_size": 32, "extra_config": extra})
    assert (found["0.mlp.down_proj"].bits, found["1.mlp.down_proj"].bits) == (2, 8)
    assert "0.self_attn.o_proj" not in found  # a plain key that names no layer is searched for

    groups = {
        "class": group(["Linear"], num_bits=8),
        "later": group(["re:model.*down"], num_bits=3),
        "earlier": group(["re:.*1.mlp.down"], num_bits=2),
    }
    found = schemes(llama, modifier(config_groups=groups, ignore=["re:.*o_proj"]))
    assert [found[name].bits for name in ("1.mlp.down_proj", "0.mlp.down_proj", "lm_head")] == [
        2,
        3,
        8,
    ]
    assert "0.self_attn.o_proj" not in found


def test_presets(saved):
    model = saved(**WIDE)
    plain = modifier("QuantizationModifier", scheme="W4A16", ignore="lm_head")
    assert bitlathe.plan(model, recipe=plain).recipe.algorithm == "rtn"
    assert set(schemes(model, plain).values()) == {Scheme(4, 128)}
    found = schemes(model, modifier(scheme={"W8A16": ["re:.*attn"], "W4A16_ASYM": ["re:.*mlp"]}))
    assert (found["0.self_attn.q_proj"], found["0.mlp.up_proj"]) == (
        Scheme(8, 128),
        Scheme(4, 128, False),
    )


@pytest.mark.parametrize("prefix", ["language_model.model.layers", "model.language_model.layers"])
def test_both_spellings_of_a_multimodal_name(prefix, saved):
    recipe = AUTO_ROUND | {
        "block_name_to_quantize": prefix,
        "extra_config": {f"{prefix}.0.mlp.down_proj": FLOAT},
    }
    assert len(schemes(saved("llava"), recipe, group_size=32)) == 13


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (AUTO_ROUND | {"data_type": "mx_fp", "bits": 6}, "weights in mx_fp at 6 bits"),
        (AUTO_ROUND | {"group_size": -2}, "group_size"),
        (AUTO_ROUND | {"act_bits": 4, "act_data_type": "mx_int"}, "activations in mx_int"),
        (AUTO_ROUND | {"static_kv_dtype": "int4"}, "static_kv_dtype"),
        (AUTO_ROUND | {"transform_config": {"hadamard": 32}}, "transform_config"),
        (AUTO_ROUND | {"block_name_to_quantize": "decoder.layers"}, "nothing to quantize"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (modifier(scheme="LUTB"), "LUTB"),
        (
            modifier(scheme="FP8_DYNAMIC", kv_cache_scheme={"num_bits": 8}),
            "KV cache as static int8",
        ),
        (modifier(config_groups={"g": group(["Linear"], dynamic=True)}), "at inference"),
        (
            modifier(config_groups={"g": group(["Linear"], block_structure=[8, 8])}),
            "block_structure",
        ),
        (
            modifier(actorder="static", config_groups={"g": group(["Linear"], actorder="group")}),
            "actorder",
        ),
        (
            modifier(
                config_groups={
                    "g": group(["Linear"], num_bits=5, type="float")
                    | {"output_activations": {"a": 1}}
                }
            ),
            "outputs.*5-bit numbers of type float",
        ),
        ({"per_channel": True, "reduce_range": True}, "not a config of any installed format"),
        ({"model_type": "llama"}, "not quantized"),
        ({"bitlathe_record": 99}, "upgrade bitlathe"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(recipe, cause, llama):
    with pytest.raises(RecipeError, match=cause):
        bitlathe.plan(llama, recipe=recipe)


@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_a_checkpoints_config_is_a_recipe_for_the_same_layers(format, llama, run):
    result = run(
        llama, format=format, layer=["self_attn:bits=8"], ignore=["layers.0.mlp"], lm_head=True
    )
    (result.output / "bitlathe.json").unlink()
    expected = [(layer.spec.name, layer.scheme) for layer in result.plan.layers]
    for source in (result.output, result.output / "config.json"):
        plan = bitlathe.plan(llama, recipe=source)
        assert [(layer.spec.name, layer.scheme) for layer in plan.layers] == expected
        assert plan.recipe.format == format


@pytest.mark.parametrize(
    "options", [{"algo": "lathe", "bits": 3}, {"algo": "autoround", "iters": 5, "seed": 7}]
)
def test_an_output_repeats_its_run_to_the_byte(options, llama, run, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"input_ids": r}) for r in tiny.token_rows().tolist()))
    first = run(llama, dataset=data, ignore=["layers.0.mlp"], **options)
    assert files(run(llama, recipe=first.output).output) == files(first.output)

    data.write_text(data.read_text().replace("1", "0").replace("[0", "[1").replace(" 0", " 1"))
    heard = Recorder()
    run(llama, recipe=first.output, listeners=[heard])
    assert any("data_digest" in notice for notice in heard.notices)


def test_data_given_in_python_must_be_given_again(llama, run):
    with pytest.raises(DataError, match="given in Python"):
        run(llama, recipe=run(llama, algo="gptq").output)


def test_only_the_unused_keys_of_meta_are_named(llama):
    meta = {"damp_percent": 0.05, "true_sequential": False, "quantizer": ["gptqmodel:5.0.0"]}
    plan = bitlathe.plan(llama, recipe=GPTQ | {"meta": meta, "damp_percent": None})
    assert plan.recipe.options.items() >= {"damp": 0.05, "true_sequential": False}.items()
    assert plan.notes == ["In meta: Keys with no effect here: quantizer."]


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        (GPTQ, "meta", {"damp_percent": 0.05}),
        (GPTQ, "meta", {"static_groups": True, "mse": 2.4}),
        (GPTQ, "autoround_version", "0.4.1"),
        ({"bits": 4, "group_size": 32}, "quant_method", "awq"),
    ],
    ids=str,
)
def test_a_key_that_has_an_effect_is_not_said_to_have_none(recipe, key, value, llama):
    without, plan = (
        bitlathe.plan(llama, recipe=each, group_size=32) for each in (recipe, recipe | {key: value})
    )
    assert plan.recipe != without.recipe
    assert not any(key in note and "no effect" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("recipe", "addition", "note"),
    [
        (GPTQ, {"static_groups": True}, "static_groups has no effect"),
        (GPTQ | {"desc_act": True}, {"act_group_aware": True}, "act_group_aware has no effect"),
        (GPTQ | {"checkpoint_format": "gptq"}, {"format": "gptq_v2"}, "format has no effect"),
        (GPTQ | {"damp_percent": 0.1}, {"meta": {"damp_percent": 0.2}}, "In meta: .*damp_percent"),
        (GPTQ | {"mse": 2}, {"mse": 3}, "mse .*whatever its value"),
        (GPTQ | {"dynamic": {".*": {}}}, {"dynamic": {".*": {"mse": 2}}}, "In dynamic: .*mse"),
        (AWQ | {"w_bit": 4}, {"bits": 8}, "bits has no effect"),
        (AWQ | {"q_group_size": 32}, {"group_size": 64}, "group_size has no effect"),
        (AUTO_ROUND | {"batch_size": 2}, {"train_bs": 4}, "train_bs has no effect"),
        (AUTO_ROUND | BLOCKS, {"quant_block_list": ["x"]}, "quant_block_list has no effect"),
        (
            AUTO_ROUND | {"extra_config": {"mlp": {}}},
            {"extra_config": {"mlp": {"scale_dtype": "float32"}}},
            "In extra_config: .*scale_dtype",
        ),
        (
            AUTO_ROUND | {"sym": False},
            {"packing_format": "auto_round:auto_gptq"},
            "packing_format has no effect",
        ),
        (TUNED | GPTQ, {"packing_format": "auto_round"}, "packing_format has no effect"),
        (TUNED | AWQ, {"zero_point": True}, ".*no effect here: zero_point"),
        (
            TUNED | GPTQ | {"modules_in_block_to_quantize": [MLP]},
            BLOCKS,
            "block_name_to_quantize has no effect",
        ),
        (
            TUNED | GPTQ | {"dynamic": {".*": {}}},
            {"dynamic": {".*": {"mse": 2}}},
            "In dynamic: .*mse",
        ),
        (
            modifier(scheme={"W4A16": ["re:.*mlp"]}),
            modifier(scheme={"W4A16": ["re:.*mlp"]}, targets=["Linear"]),
            "The modifier's own targets have no effect",
        ),
        (
            modifier("QuantizationModifier", **one_group()),
            modifier("QuantizationModifier", **one_group(actorder="weight")),
            "actorder has no effect",
        ),
        (modifier(**one_group()), modifier(**one_group(block_size=8)), "In weights: .*block_size"),
        (one_group(), one_group(observer="minmax"), "observer has no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_has_no_effect_is_named(recipe, addition, note, llama):
    without, plan = (
        bitlathe.plan(llama, recipe=each, group_size=32) for each in (recipe, recipe | addition)
    )
    assert plan.recipe == without.recipe
    assert any(re.match(note, line) for line in plan.notes), plan.notes


@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_static_act_order_makes_a_dynamic_recipe_portable(format, served_llama):
    llama, options = served_llama, {"recipe": configs.dynamic_act_order(2), "group_size": 32}
    assert any("--actorder static" in note for note in bitlathe.plan(llama, **options).notes)
    plan = bitlathe.plan(llama, actorder="static", format=format, **options)
    assert not any(runtime.refusal for runtime in plan.runtimes)


def test_enable_alg_ext_runs_as_the_flag_that_its_note_names(llama):
    plan = bitlathe.plan(llama, recipe=AUTO_ROUND | {"enable_alg_ext": True}, group_size=32)
    by_flag = bitlathe.plan(llama, recipe=AUTO_ROUND, warm_start=True, group_size=32)
    assert "--warm-start" in plan.notes[0] and plan.recipe == by_flag.recipe
