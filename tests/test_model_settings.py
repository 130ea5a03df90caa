"""Whatever a config says, llama.cpp and mlx-lm agree with transformers, or the plan refuses."""

import os
import re
import shutil
from functools import partial

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from config_changes import (
    FULL,
    LEFTOVERS,
    PROMPT,
    ROPE,
    SCALINGS,
    SLIDING,
    WINDOW,
    build,
    cases,
    distance,
    last_logits,
)
from outputs import edit_json
from readers import gguf_file, llama_cpp

import bitlathe
from bitlathe.errors import RecipeError
from bitlathe_gguf._architecture import ARCHITECTURES
from bitlathe_gguf._metadata import ollama_fault
from bitlathe_gguf._ollama import running as ollama_running
from bitlathe_mlx import _running
from bitlathe_mlx._families import FAMILIES

os.environ["MLX_DISABLE_COMPILE"] = "1"  # which would call a C++ compiler for each model
TOLERANCE = 0.01
OPTIONS = {"gguf": {"scheme": "F16"}, "mlx": {"format": "mlx", "bits": 8}}


def llama_cpp_distance(output, model, prompt):
    path, saving = gguf_file(output), ["--save-logits", "--logits-output-dir", output]
    llama_cpp("llama-debug", "-m", path, "-p", prompt, "-c", "256", "-t", "1", *saving)
    ids = np.fromfile(output / f"llamacpp-{path.stem}-tokens.bin", np.int32).tolist()
    logits = torch.from_numpy(np.fromfile(output / f"llamacpp-{path.stem}.bin", np.float32))
    return distance(logits, last_logits(model, ids))


def mlx_lm_distance(output, model, prompt):
    pytest.importorskip("mlx_lm")
    with _running.start(output, trust_remote_code=False) as running:
        ids, predicted = running.tokenize(prompt), running.predict(prompt)
    # The source's settings with the rounded weights. The rewritten config.json must mean the same.
    rounded = bitlathe.load(output, device="cpu")
    model.load_state_dict(rounded.state_dict())
    expected = generated_logits(model, ids)
    assert distance(generated_logits(rounded, ids), expected) < 1e-4, "config.json has changed it"
    return distance(torch.tensor(list(predicted.values())), expected)


def generated_logits(model, ids):
    """mlx-lm feeds the prompt's last token by itself, which matters to dynamic RoPE scaling."""
    cache = model(torch.tensor([ids[:-1]]), use_cache=True).past_key_values
    return model(torch.tensor([ids[-1:]]), cache=cache).logits[0, -1].float()


DISTANCES = {"gguf": llama_cpp_distance, "mlx": mlx_lm_distance}


@pytest.fixture
def attempt(run, tmp_path):
    """Returns the plan's refusal. Without one, it asserts that the runtime agrees."""
    tokenizer = tiny.tokenizer()

    def attempt(format_name, family, change, edit=None):
        source, output = tmp_path / "source", tmp_path / "output"
        for folder in (source, output):
            shutil.rmtree(folder, ignore_errors=True)
        model = build(family, change)
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        if edit:
            edit_json(source / "config.json", edit)
        try:
            result = run(source, output, **OPTIONS[format_name])
        except RecipeError as refusal:
            return str(refusal)

        measure, prompt = partial(DISTANCES[format_name], output, model), PROMPT
        if limit := stated_limit(result):
            assert measure(PROMPT) > TOLERANCE, f"it is right beyond {limit} tokens, too"
            prompt = PROMPT[: limit - 1]
        error = measure(prompt)
        if error >= TOLERANCE and getattr(model.config, "num_local_experts", 0):
            # Rounding can send a token to another expert, but not in most prompts.
            error = max(measure(prompt[::-1]), measure(prompt.upper()))
        assert error < TOLERANCE, f"it is off by {error:.3f}"
        return None

    return attempt


def stated_limit(result):
    """The length beyond which the plan says that the runtime would need a sliding window."""
    remarks = " ".join(result.plan.runtimes[0].remarks)
    found = re.search(r"(?:window of|exact only within) (\d+) tokens", remarks)
    return int(found[1]) if found and int(found[1]) < len(PROMPT) else None


def rope(rope_type, **keys):
    return {"rope_parameters": ROPE | {"rope_type": rope_type} | SCALINGS[rope_type] | keys}


UNUSED_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
SCALED_WINDOWS = {"rope_parameters": {FULL: ROPE, SLIDING: rope("linear")["rope_parameters"]}}


@pytest.mark.parametrize(
    ("format_name", "family", "change"),
    [
        ("mlx", "llama", rope("yarn", attention_factor=1.0)),
        ("mlx", "qwen3", rope("yarn", factor=None, mscale=3.0)),
        ("mlx", "mistral", LEFTOVERS),
        ("mlx", "mistral", {"sliding_window": WINDOW}),
        ("mlx", "qwen2", UNUSED_WINDOW),
        ("mlx", "qwen3_moe", {}),  # its config declares no head_dim
        ("mlx", "granitemoehybrid", {"position_embedding_type": None}),
        ("mlx", "granitemoehybrid", {"shared_intermediate_size": 64}),
        ("gguf", "qwen2", rope("yarn", attention_factor=1.0)),
        ("gguf", "mixtral", rope("llama3")),
        ("gguf", "llama", rope("default", partial_rotary_factor=0.5)),
        ("gguf", "qwen2", LEFTOVERS),
        ("gguf", "qwen2", UNUSED_WINDOW),
        ("gguf", "mistral", {"sliding_window": WINDOW}),
    ],
    ids=lambda value: "-".join(value)[:40] if isinstance(value, dict) else value,
)
def test_the_runtime_agrees(format_name, family, change, attempt):
    assert attempt(format_name, family, change) is None


@pytest.mark.parametrize(
    ("format_name", "family", "change", "words"),
    [
        ("mlx", "llama", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("mlx", "gemma2", {"hidden_activation": "silu"}, "hidden_activation is silu"),
        ("mlx", "qwen3", {"attention_bias": True}, "attention_bias is True"),
        ("mlx", "qwen2", {"head_dim": 64}, "head_dim"),
        ("mlx", "llama", {"is_causal": False}, "only decoders"),
        ("mlx", "llama", rope("yarn", truncate=False), "truncate"),
        ("mlx", "llama", rope("yarn", factor=1.0, attention_factor=1.5), "attention_factor"),
        ("mlx", "phi3", rope("longrope", short_factor=[1.0] * 16), "short_factor"),
        ("mlx", "phi3", rope("longrope", attention_factor=1.0), "attention_factor"),
        ("mlx", "gemma2", {"attn_logit_softcapping": None}, "soft caps"),
        ("mlx", "gemma3_text", {"final_logit_softcapping": 1.0}, "final_logit_softcapping"),
        ("mlx", "gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("mlx", "gemma3_text", {"layer_types": [SLIDING] * 2}, "full attention"),
        ("mlx", "gemma3_text", SCALED_WINDOWS, "scaling of layers with a sliding window"),
        ("gguf", "qwen2", {"head_dim": 64}, "head_dim"),
        ("gguf", "phi3", {"head_dim": 64}, "head_dim"),
        ("gguf", "llama", {"is_causal": False}, "next token"),
        ("gguf", "llama", rope("yarn", beta_fast=8.0), "beta_fast is 8"),
        ("gguf", "qwen3_moe", {"num_experts": 0}, "without experts"),
        ("gguf", "gemma2", {"layer_types": [FULL] * 2}, "both sliding and full"),
        ("gguf", "gemma3_text", {"layer_types": [SLIDING] * 2}, "both sliding and full"),
        ("gguf", "gemma3_text", SCALED_WINDOWS, "scaling in the layers with a sliding window"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_the_plan_refuses(format_name, family, change, words, attempt):
    assert re.search(f"{words}.*another --format", attempt(format_name, family, change) or "")


def test_a_context_that_is_cut_shows_in_the_summary_and_the_card(saved, run, capsys):
    source = saved("mistral", sliding_window=4096, max_position_embeddings=32768)
    output = run(source, format="gguf", quiet=False).output
    assert gguf.GGUFReader(gguf_file(output)).fields["llama.context_length"].contents() == 4096
    for text in ("".join(capsys.readouterr()), (output / "README.md").read_text()):
        assert "cut to the sliding window of 4096 tokens, from 32768" in " ".join(text.split())


def test_the_plan_says_when_llama_cpp_takes_the_long_factors(saved):
    change = rope("longrope", short_factor=[1.0] * 16)
    source = saved("phi3", original_max_position_embeddings=512, **change)
    (remark,) = bitlathe.plan(source, format="gguf").runtimes[0].remarks
    assert "context above 512 tokens" in remark


def test_a_file_alone_tells_its_yarn_scaling(run, tmp_path):
    model = build("qwen2", rope("yarn", attention_factor=1.5))
    output = run(tiny.save(model, tmp_path / "source"), scheme="F16").output
    alone = bitlathe.load(gguf_file(output).rename(tmp_path / "alone.gguf"), device="cpu")
    ids = list(PROMPT.encode())
    assert distance(last_logits(alone, ids), last_logits(model, ids)) < TOLERANCE


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", rope("yarn", attention_factor=1.0)),
        ("qwen2", rope("yarn")),
        ("granitemoe", rope("yarn")),
        ("gemma3_text", {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}),
        ("gemma3_text", {}),
    ],
    ids=["llama", "qwen2", "granitemoe", "gemma3", "gemma3 with another period"],
)
def test_ollama_agrees_where_it_has_other_code(family, change, run, tmp_path):
    model = build(family, change)
    output = run(tiny.save(model, tmp_path / "source"), scheme="F16").output
    with ollama_running.start(output) as running:
        likeliest = running.predict(PROMPT)
    expected = last_logits(model, transformers.AutoTokenizer.from_pretrained(output).encode(PROMPT))
    difference = torch.tensor(list(likeliest.values())) - expected[list(likeliest)]
    agrees = difference.std() / expected.std() < ollama_running.OllamaModel.logit_tolerance
    assert agrees == (ollama_fault(model.config) is None)


def without_defaults(document):
    defaults = transformers.CONFIG_MAPPING[document["model_type"]]().to_dict()
    for key in [key for key, value in document.items() if defaults.get(key, ...) == value]:
        if key != "model_type":
            del document[key]


def in_keys_of_transformers_4(document):
    scaling = document.pop("rope_parameters")
    if SLIDING in scaling:
        document["rope_local_base_freq"], scaling = scaling[SLIDING]["rope_theta"], scaling[FULL]
    names = ("rope_theta", "partial_rotary_factor")
    old = ("rotary_emb_base", "rotary_pct") if document["model_type"] == "gpt_neox" else names
    for old_name, name in zip(old, names, strict=True):
        if name in scaling:
            document[old_name] = scaling.pop(name)
    document["rope_scaling"] = {"type": scaling["rope_type"], **scaling}


@pytest.mark.long
@pytest.mark.parametrize(
    ("format_name", "family"),
    [*(("gguf", family) for family in ARCHITECTURES), *(("mlx", family) for family in FAMILIES)],
)
def test_each_field_changed_in_turn(format_name, family, attempt):
    for edit in (None, without_defaults, in_keys_of_transformers_4):
        assert attempt(format_name, family, {}, edit) is None
    faults = []
    for case in cases(family):
        try:
            refusal = attempt(format_name, family, case.change)
            if refusal and case.same_as is not None:
                assert attempt(format_name, family, case.same_as), f"needlessly: {refusal}"
        except Exception as error:
            faults.append(f"{case.name}: {str(error)[-300:]}")
    assert not faults, "\n".join(faults)
