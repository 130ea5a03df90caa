"""MLX folders, as mlx-lm loads them."""

import json
import os
import shutil

import numpy as np
import pytest
import tiny
import torch
from test_gguf import LLAMA3, LONGROPE, TWO_ROPES

import bitlathe
from bitlathe.errors import ModelError, RecipeError
from bitlathe_mlx._runtimes import FAMILIES

os.environ["MLX_DISABLE_COMPILE"] = "1"  # which would call a C++ compiler for each model
mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

# Far from the base that mlx-lm would assume.
LOW_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
ONE_FACTOR = LONGROPE | {"short_factor": LONGROPE["long_factor"]}
CHANGES = {
    "gemma3_text": {"rope_parameters": TWO_ROPES},
    "gemma2": {"sliding_window": 64, **LOW_BASE},
    "mistral": {"sliding_window": None, "rope_parameters": LLAMA3},
    "phi3": {"rope_parameters": ONE_FACTOR, "original_max_position_embeddings": 512},
    "qwen2": {"tie_word_embeddings": True, **LOW_BASE},
}
IDS = tiny.token_rows(1, 24)


def mlx_error(folder):
    """mlx-lm refuses a folder with a missing or an unknown tensor."""
    model, _ = mlx_lm.load(str(folder))
    theirs = torch.from_numpy(np.array(model(mx.array(IDS.numpy())).astype(mx.float32)))
    ours = bitlathe.load(folder, device="cpu")(IDS).logits
    return ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).quantile(0.75)


@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_lm_gives_our_logits(family, saved, run):
    result = run(saved(family, **CHANGES.get(family, LOW_BASE)), format="mlx")
    assert result.plan.embedding_scheme.group_size == 64
    assert mlx_error(result.output) < 1e-3


@pytest.mark.parametrize("bits", [2, 3, 5, 6, 8])
def test_each_width(bits, llama, run):
    assert mlx_error(run(llama, format="mlx", bits=bits, group_size=32).output) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "granitemoehybrid"])
def test_mixed_widths_and_float_layers(family, saved, run):
    down = "output_linear" if family == "granitemoehybrid" else "down_proj"
    options = {"layer": [f"{down}:bits=6,group_size=32", "q_proj:bits=3"], "embedding_bits": 8}
    floats = ["k_proj", "layers.1"]
    result = run(saved(family), format="mlx", algo="lathe", ignore=floats, **options)
    assert {scheme.bits for scheme in result.plan.schemes} == {3, 4, 6, 8}
    assert mlx_error(result.output) < 1e-3


def test_a_bfloat16_model_has_bfloat16_scales(run, tmp_path):
    source = tiny.save(tiny.build().bfloat16(), tmp_path / "source")
    assert mlx_error(run(source, format="mlx").output) < 0.03


def test_a_budget_includes_the_embeddings(llama, run):
    data = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48}
    result = run(llama, format="mlx", target_size="80KB", **data)
    assert 72_000 < (result.output / "model.safetensors").stat().st_size <= 80_000
    assert len(result.plan.schemes) > 1
    assert mlx_error(result.output) < 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_we_read_mlx_lms_own_folders(family, saved, run, tmp_path):
    ours, source = run(saved(family), format="mlx"), tmp_path / "source"
    shutil.copytree(saved(family), source)
    config = json.loads((ours.output / "config.json").read_text())
    plain = {key: value for key, value in config.items() if not key.startswith("quantization")}
    (source / "config.json").write_text(json.dumps(plain))
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True)
    assert bitlathe.verify(tmp_path / "theirs").problems == []
    assert mlx_error(tmp_path / "theirs") < 1e-3


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"bits": 7}, "cannot hold 7-bit"),
        ("llama", {"group_size": 16}, "groups of 16"),
        ("gpt2", {}, "not known to load the model type gpt2"),
        ("mixtral", {"ignore": "experts.0"}, "differ in"),
    ],
    ids=str,
)
def test_what_mlx_lm_would_not_load_is_refused(family, options, words, saved, run):
    with pytest.raises(RecipeError, match=words):
        run(saved(family), format="mlx", **options)


def test_a_cut_file(llama, run):
    path = run(llama, format="mlx").output / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="truncated"):
        bitlathe.verify(path.parent)
