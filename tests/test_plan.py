"""The plan finds what would go wrong before any work is done."""

import itertools
import json
import math
import re
import time
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from outputs import tensors
from safetensors.torch import save_file

import bitlathe
from bitlathe._checkpoint.shards import Shards
from bitlathe._recipe.patterns import LayerIndex
from bitlathe.contracts import LayerSpec, Rule, Scheme, TensorSpec
from bitlathe.errors import PluginError, RecipeError


def refusals(plan):
    return [runtime.name for runtime in plan.runtimes if runtime.refusal]


def test_defaults(saved):
    plan = bitlathe.plan(saved(), device="cpu")
    recipe = plan.recipe
    assert (recipe.algorithm, recipe.observer, recipe.format) == ("lathe", "mse", "auto_round")
    assert (recipe.nsamples, recipe.seqlen, recipe.batch_size) == (32, 512, 1)
    assert plan.schemes == [Scheme(4, 64)]
    assert bitlathe.plan(saved(hidden_size=128, head_dim=64)).schemes == [Scheme(4, 128)]
    assert bitlathe.plan(saved(intermediate_size=96)).schemes == [Scheme(4, 32)]
    assert bitlathe.plan(saved(), algo="gptq").recipe.observer == "mse"


def test_defaults_on_a_gpu(llama, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * 10**9,) * 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    plan = bitlathe.plan(llama)
    assert (plan.device.type, plan.recipe.nsamples, plan.recipe.seqlen) == ("cuda", 128, 2048)


def test_effort(llama):
    def chosen(**options):
        recipe = bitlathe.plan(llama, device="cpu", **options).recipe
        extras = [name for name in ("warm_start", "two_sided") if recipe.options.get(name)]
        return recipe.algorithm, recipe.nsamples, *extras, *(step.name for step in recipe.steps)

    assert chosen(effort="quick") == ("lathe", 8)
    assert chosen(effort="standard") == chosen() == ("lathe", 32)
    assert chosen(effort="best") == chosen(effort="best", bits=3) == ("lathe", 64, "two_sided")
    assert chosen(effort="best", bits=2) == ("lathe", 64, "two_sided", "distill")
    assert chosen(effort="best", bits=2, step="none", two_sided=False) == ("lathe", 64)
    assert chosen(effort="best", bits=2, algo="autoround") == ("autoround", 64, "warm_start")
    assert chosen(effort="best", nsamples=5, warm_start=False) == ("autoround", 5)
    notes = bitlathe.plan(llama, device="cpu", effort="best").notes
    assert any("takes about 2.4 times as long as the defaults: roughly" in note for note in notes)


@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_the_planned_size_is_the_written_size(format, saved, run):
    result = run(saved("mixtral"), format=format, bits=3)
    assert result.plan.output_bytes == sum(t.nbytes for t in tensors(result.output).values())


def test_a_200b_model_is_planned_from_headers(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 64}
    config = tiny.config(
        "llama", **sizes, num_attention_heads=128, head_dim=128, num_key_value_heads=8
    )
    with torch.device("meta"):
        state = tiny.auto_class(config).from_config(config).state_dict()
    shards = Shards(
        tmp_path, {k: TensorSpec(tuple(v.shape), torch.bfloat16) for k, v in state.items()}
    )
    for name, header in shards._headers.items():
        with (tmp_path / name).open("wb") as file:
            file.write(header)
            file.truncate(shards.sizes[name])  # sparse: it takes no room
    index = {"weight_map": {name: file for name, (file, _) in shards._places.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(tmp_path)

    plan = bitlathe.plan(tmp_path)
    assert plan.source_bytes > 400e9
    assert math.isclose(plan.bits_per_weight, 4 + 20 / 128)
    assert plan.tensor_parallel_sizes == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"layer": ["q_proj:bits=8"]}, r"qkv_proj.*q_proj: 8 bit"),
        ("llama", {"ignore": ["gate_proj"]}, r"gate_up_proj.*gate_proj: float"),
        ("qwen3_moe", {"ignore": ["experts.1"]}, r"mlp\.experts.*experts\.1\.gate_proj: float"),
        (
            "qwen3_moe",
            {"layer": ["mlp.gate:bits=8"], "format": "compressed_tensors"},
            r"targets model\.layers\.0\.mlp\.gate",
        ),
    ],
)
def test_what_a_server_would_refuse_needs_insisting(family, options, cause, saved, run, tmp_path):
    with pytest.raises(RecipeError, match=f"{cause}.*vLLM and SGLang would refuse.*--force"):
        run(saved(family), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    forced = run(saved(family), algo="gptq", force=True, **options)
    assert {"vLLM", "SGLang"} <= set(refusals(bitlathe.verify(forced.output)))


def test_a_broad_pattern_spares_the_router(saved):
    plan = bitlathe.plan(saved("qwen3_moe"), layer=["mlp:bits=8"])
    assert not plan.problems and len(plan.quantized) == 2 * (4 + 12)


@pytest.mark.parametrize(
    ("options", "refusing"),
    [
        ({}, []),
        ({"bits": 3}, ["SGLang"]),
        ({"asym": True, "bits": 8}, ["vLLM", "SGLang"]),
        ({"format": "auto_gptq", "bits": 3}, ["vLLM", "SGLang"]),
        ({"format": "auto_gptq", "asym": True}, ["vLLM", "SGLang"]),
        ({"format": "auto_gptq", "layer": ["mlp:bits=8"]}, []),
        ({"format": "compressed_tensors", "bits": 3, "asym": True}, ["SGLang"]),
        ({"group_size": 16}, ["vLLM", "SGLang"]),
    ],
    ids=str,
)
def test_runtimes(options, refusing, served_llama):
    assert refusals(bitlathe.plan(served_llama, **options)) == refusing


def test_sglang_needs_whole_tiles(llama):
    assert refusals(bitlathe.plan(llama)) == ["SGLang"]


def test_a_plan_that_no_runtime_loads_has_a_problem(llama):
    plan = bitlathe.plan(llama, format="auto_gptq", asym=True, layer=["mlp:bits=8"])
    assert refusals(plan) == ["transformers", "vLLM", "SGLang"]
    assert "No known runtime" in plan.problems[0]


def test_gptq_rules_also_match_vllms_fused_names(llama, run):
    output = run(llama, format="auto_gptq", layer=["layers.1.self_attn:bits=8"]).output
    rules = json.loads((output / "quantize_config.json").read_text())["dynamic"]
    names = [f"model.layers.{n}.self_attn.qkv_proj" for n in (0, 1, 11)]
    assert [any(re.match(rule[2:], name) for rule in rules) for name in names] == [
        False,
        True,
        False,
    ]


def test_a_group_size_that_does_not_fit(saved):
    with pytest.raises(RecipeError, match=r"q_proj \(width 576, groups of 128\).*16, 32, 64, -1"):
        bitlathe.plan(saved(hidden_size=576), group_size=128)


@pytest.mark.parametrize("width", [200, 100])
def test_odd_shapes_stay_in_float_and_are_declared(width, saved, run, readers):
    result = run(saved(intermediate_size=width))
    assert {spec.name.split(".")[3] for spec, _ in result.plan.quantized} == {"self_attn"}
    assert f"mlp.gate_proj [{width}, 64]" in result.plan.notes[0]
    assert readers.fault(result) is None


def test_three_groups_do_not_split_over_two_gpus(saved):
    model = saved(intermediate_size=192, num_attention_heads=4)
    assert bitlathe.plan(model, group_size=64).tensor_parallel_sizes == [1]
    assert bitlathe.plan(model, group_size=32).tensor_parallel_sizes == [1, 2]


def test_patterns_match_whole_segments(saved):
    plan = bitlathe.plan(saved(num_hidden_layers=12), ignore=["layers.1", "*_attn", r"re:11\.mlp"])
    assert [count for _, count in plan.matches] == [7, 48, 3]
    assert [count for _, count in bitlathe.plan(saved("qwen3_moe"), ignore=["gate"]).matches] == [2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ignore": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"ignore": ["gate"]}, "matches no layer"),
        ({"ignore": ["*"]}, "nothing to quantize"),
        ({"layer": ["mlp=8"]}, "should look like"),
        ({"layer": ["mlp:bitz=8"]}, "bitz"),
        ({"bits": 5}, "cannot hold 5-bit.*--format compressed_tensors"),
        ({"bits": 9}, "bits"),
        ({"group_size": 0}, "group_size"),
        ({"algo": "gptq", "actorder": "dynamic"}, "Use --format auto_gptq"),
        ({"algo": "rtn", "iters": 5}, "--iters belongs to the algorithm 'autoround'"),
        ({"algo": "rtn", "nsamples": 5}, "uses no data"),
        ({"algo": "gptq", "damp": -1}, "damp"),
        ({"group_sise": 32}, "Did you mean 'group_size'"),
        ({"seqlen": 4096}, "limit of 2048"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"asym": True, "packing_format": "auto_round:auto_gptq"}, "symmetric"),
    ],
    ids=str,
)
def test_an_option_works_or_is_refused(options, cause, llama):
    with pytest.raises(RecipeError, match=cause):
        bitlathe.plan(llama, **options)


def test_a_mistyped_plugin_gets_a_suggestion(llama):
    with pytest.raises(PluginError, match="Did you mean 'auto_gptq'"):
        bitlathe.plan(llama, format="autogptq")


def test_a_tied_head_cannot_be_quantized(saved):
    with pytest.raises(RecipeError, match="tied to the embeddings"):
        bitlathe.plan(saved(tie_word_embeddings=True), lm_head=True)


def test_a_plan_reads_no_weight(own_llama):
    poisoned = {name: torch.full_like(t, torch.nan) for name, t in tensors(own_llama).items()}
    save_file(poisoned, own_llama / "model.safetensors")
    assert len(bitlathe.plan(own_llama).quantized) == 14


def test_many_patterns_on_many_experts_need_no_long_matching(monkeypatch):
    """The wall clock, which a busy machine makes race, has no say."""
    sizes = {"num_hidden_layers": 60, "num_experts": 256}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config("qwen3_moe", **sizes))
    layout = SimpleNamespace(
        unloaded=[], blocks=["any.0"], block_list_aliases=[], disk_spelling=str
    )
    names = [name for name, module in model.named_modules() if name.endswith("_proj")]
    parts = itertools.product(range(60), range(256), ("gate", "up", "down"))
    names += [f"model.layers.{block}.mlp.experts.{n}.{part}_proj" for block, n, part in parts]
    about = {"shape": (64, 64), "weight": None, "block": "any.0"}
    layout.layers = {name: LayerSpec(name=name, disk_name=name, **about) for name in names}
    monkeypatch.setattr(time, "monotonic", itertools.count(step=100).__next__)
    index = LayerIndex(layout)
    for block in range(60):
        for part, count in (("self_attn", 4), ("mlp", 3 * 256)):
            rule = Rule(pattern=rf".*model\.layers\.{block}\.{part}.*", match="name_or_regex")
            assert len(index.find(rule)) == count


@pytest.mark.parametrize(
    "pattern", ["", "^model", r"proj$", r"\d\..*up", "^$", "j.m", r"j\sm", "(?<!q)_p"]
)
def test_a_regex_finds_what_it_finds_name_by_name(pattern, llama):
    layout = bitlathe.plan(llama).layout
    found = LayerIndex(layout).find(Rule(pattern=f"re:{pattern}"))
    assert [spec.name for spec in found] == [n for n in layout.layers if re.search(pattern, n)]
