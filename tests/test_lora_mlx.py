"""An adapter that mlx-lm saved is merged to the model that mlx-lm runs."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from loras import IDS, TIED, float_model
from outputs import edit_json, edit_tensors

import bitlathe
from bitlathe.errors import ModelError

mx = pytest.importorskip("mlx.core")
SETTINGS = json.loads((Path(__file__).parent / "failing/mlx-lm.adapter_config.json").read_text())


@pytest.fixture(autouse=True)
def uncompiled():
    """On a CPU, MLX would spend seconds in a C++ compiler."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def for_mlx(base, folder):
    """A copy in the spellings that mlx-lm expects, which are those of published models."""

    def respell(config):
        config.update(config["rope_parameters"])
        if config["model_type"].startswith("qwen3"):
            config.setdefault("num_experts", config.get("num_local_experts"))
            config["full_attention_interval"] = 2
        if config["model_type"] == "granitemoehybrid":
            config["layer_types"] = ["attention"] * 2
        if config["model_type"] == "gemma3_text":
            config["sliding_window_pattern"] = 2
        if config["model_type"] == "gpt_oss":
            config["rope_scaling"] = config["rope_parameters"]

    def as_linears(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            stored[f"{name}.weight"] = stored.pop(name).mT.contiguous()

    edit_json(shutil.copytree(base, folder) / "config.json", respell)
    edit_tensors(folder, as_linears)
    return folder


def mlx_logits(base, adapter=None):
    import mlx_lm

    model, _ = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))
    return torch.from_numpy(numpy.array(model(mx.array(IDS.numpy()))))


def fine_tune(base, folder, kind="lora", keys=None):
    """What `mlx_lm.lora --train` does and saves, with a random step in place of training."""
    from mlx.utils import tree_flatten
    from mlx_lm import load
    from mlx_lm.tuner.utils import linear_to_lora_layers

    mx.random.seed(0)
    model, _ = load(str(base))
    model.freeze()
    factors = SETTINGS["lora_parameters"] | ({"keys": keys} if keys else {})
    if kind == "full":
        factors = None
        for layer in model.layers:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, SETTINGS["num_layers"], factors, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    stepped = {name: value + 0.005 * mx.random.normal(value.shape) for name, value in trained}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), stepped)
    settings = {"model": str(base), "fine_tune_type": kind, "lora_parameters": factors}
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | settings))


TABLES = ["model.embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("family", "config", "kind", "keys"),
    [
        ("llama", {}, "lora", None),
        ("llama", {}, "dora", None),
        ("llama", {}, "dora", TABLES),
        ("llama", TIED, "lora", TABLES),
        ("qwen2", {}, "full", None),
        ("granitemoehybrid", {}, "lora", None),
        ("mixtral", {}, "lora", None),
        ("qwen3_moe", {}, "lora", None),
        ("granitemoe", {}, "lora", None),
        ("gpt_oss", {}, "lora", None),
        ("gpt_oss", {}, "full", None),
        ("qwen3_next", {}, "full", None),
        ("gemma3_text", {}, "full", None),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict | list) else value,
)
def test_the_merged_model_is_the_one_that_mlx_lm_runs(family, config, kind, keys, saved, tmp_path):
    base = saved(family, **config)
    theirs, adapter = for_mlx(base, tmp_path / "base"), tmp_path / "adapters"
    fine_tune(theirs, adapter, kind, keys)
    expected = mlx_logits(theirs, adapter)
    assert expected.dist(mlx_logits(theirs)) > 0.01 * expected.norm()
    assert float(float_model(base, adapter)(IDS).logits.dist(expected) / expected.norm()) < 5e-4


def quantize_with_mlx(source, folder, **options):
    import mlx_lm

    mlx_lm.convert(str(source), str(folder), quantize=True, **options)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"q_bits": 4},
        {"q_bits": 3, "q_group_size": 32},
        {"quant_predicate": lambda name, _: "mlp" not in name or {"bits": 6, "group_size": 32}},
    ],
    ids=["4 bits", "3 bits", "mixed"],
)
def test_a_base_that_mlx_lm_quantized_is_decoded(options, llama, run, tmp_path):
    base = quantize_with_mlx(llama, tmp_path / "base", **options)
    fine_tune(base, adapter := tmp_path / "adapters")
    expected = mlx_logits(base, adapter)
    assert float(float_model(adapter)(IDS).logits.dist(expected) / expected.norm()) < 5e-4
    assert "quantization" not in json.loads((run(adapter).output / "config.json").read_text())


def test_a_base_in_mlx_lms_own_layout_is_refused_with_a_way_out(saved, tmp_path):
    base = quantize_with_mlx(for_mlx(saved("mixtral"), tmp_path / "float"), tmp_path / "base")
    fine_tune(base, adapter := tmp_path / "adapters")
    with pytest.raises(ModelError, match=r"mlx-lm's own layout.*--lora"):
        bitlathe.plan(adapter)


def test_one_command_quantizes_it(llama, saved, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fine_tune(shutil.copytree(llama, "my-base"), adapter := tmp_path / "adapters")
    (adapter / "adapter_config.json").write_text(json.dumps(SETTINGS))
    output, expected = run("adapters", bits=8).output, mlx_logits(llama, adapter)
    assert bitlathe.load(output, device="cpu")(IDS).logits.dist(expected) < 0.03 * expected.norm()

    with pytest.raises(ModelError, match="does not fit"):
        bitlathe.plan(saved(intermediate_size=64), lora=adapter)
    with pytest.raises(ModelError, match="has no parameter"):
        bitlathe.plan(saved(num_hidden_layers=1), lora=adapter)
    edit_json(adapter / "adapter_config.json", lambda settings: settings.pop("lora_parameters"))
    with pytest.raises(ModelError, match="gives no scale"):
        bitlathe.plan(adapter)
