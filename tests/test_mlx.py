"""MLX folders, as mlx-lm loads them."""

import itertools
import json
import os
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from config_changes import build
from outputs import edit_json
from test_gguf import LLAMA3, LONGROPE, TWO_ROPES

import bitlathe
from bitlathe.contracts import Chat
from bitlathe.errors import MissingRuntimeError, ModelError, RecipeError
from bitlathe_mlx import _running
from bitlathe_mlx._families import FAMILIES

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


def checks(folder):
    return {check.name: check for check in bitlathe.verify(folder, runtime="mlx-lm").checks}


def failures(folder):
    return {name: check.detail for name, check in checks(folder).items() if check.passed is False}


@pytest.fixture
def source(tmp_path):
    """Its vocabulary is not padded, as mlx-lm prints the text of token 0 for any padding."""
    return tiny.save(build("llama", {"vocab_size": len(tiny.tokenizer())}), tmp_path / "source")


@pytest.mark.parametrize("ends", [0, [9, 0], None], ids=str)
def test_verify_passes_and_mlx_lm_stops_at_every_end_token(ends, source, run):
    edit_json(source / "generation_config.json", lambda own: own.update(eos_token_id=ends))
    found = checks(run(source, format="mlx").output)
    assert {"Tokens", "Text", "Prompt, several turns", "Logits", "Stop", "Answer"} <= found.keys()
    assert [check for check in found.values() if not check.passed] == []


@pytest.mark.parametrize(
    ("file", "change", "failing"),
    [
        ("config.json", {"rope_traditional": True}, "Logits"),
        ("config.json", {"model_file": "absent.py"}, "Load"),
        ("generation_config.json", {"eos_token_id": 0}, "Stop"),  # it takes 0 for none
    ],
    ids=str,
)
def test_verify_finds_what_only_mlx_lm_misreads(file, change, failing, source, run):
    output = run(source, format="mlx").output
    edit_json(output / file, lambda settings: settings.update(change))
    assert failures(output).keys() - {"Answer"} == {failing}


def test_verify_finds_another_prompt_and_other_text(own_llama, run):
    # mlx-lm sets enable_thinking by itself, and takes an added token's ü for a single byte.
    tokenizer = tiny.tokenizer(tiny.TEMPLATE + "{{ enable_thinking is defined }}")
    tokenizer.add_tokens(["Grüße, señor"])
    tokenizer.save_pretrained(own_llama)
    found = failures(run(own_llama, format="mlx").output)
    assert "</s>True" in found["Prompt, one turn"]
    assert "Grüße" in found["Text"]


def test_tool_calls_come_back_by_mlx_lms_parser(own_llama, run, monkeypatch):
    tiny.tokenizer(tiny.TEMPLATE + "{# <tool_call> tool_call.name #}").save_pretrained(own_llama)
    chat = Chat([{"role": "user", "content": "Hi"}])
    call = {"name": "get_weather", "arguments": {"city": "Paris"}}
    with _running.start(run(own_llama, format="mlx").output, trust_remote_code=False) as running:
        text = f"<tool_call>{json.dumps(call)}</tool_call><tool_call>{{</tool_call></s>"
        # A random model calls nothing, so its words are put into its mouth.
        tokens = itertools.chain(running.tokenize(text)[1:], itertools.repeat(0))
        generate = partial(mlx_lm.stream_generate, sampler=lambda _: mx.array([next(tokens)]))
        monkeypatch.setattr(mlx_lm, "stream_generate", generate)
        answer = running.answer(chat, max_tokens=200)
    assert answer.stopped
    assert answer.tool_calls == [call]


def test_verify_says_how_to_install_mlx_lm(llama, run, monkeypatch):
    output = run(llama, format="mlx").output
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(MissingRuntimeError, match="pip install mlx-lm"):
        bitlathe.verify(output, runtime="mlx-lm")
