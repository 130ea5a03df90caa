"""`verify --runtime llama.cpp` passes a sound file, and each of its checks can fail."""

import gguf
import pytest
import tiny
from gguf_sources import needs_llama_cpp
from readers import gguf_file

import bitlathe
from bitlathe.errors import MissingRuntimeError


def outcomes(output):
    return {check.name: check for check in bitlathe.verify(output, runtime="llama.cpp").checks}


def failures(output):
    return {name.split(",")[0] for name, check in outcomes(output).items() if check.passed is False}


def overwrite(output, key, value, index=0):
    """Change a number in the file's metadata, as a fault in the writer would."""
    field = gguf.GGUFReader(gguf_file(output), "r+").fields[key]
    field.parts[field.data[index]][0] = value


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral"])
def test_a_sound_file_passes(family, saved, run):
    checks = outcomes(run(saved(family, **tiny.WIDE), scheme="Q4_K_M").output)
    # A random model's answer may be no UTF-8, and is then not checked.
    assert checks.pop("Answer").passed is not False
    assert {"Load", "Tokens", "Text", "Prompt, several turns", "Logits", "Stop"} <= set(checks)
    assert all(check.passed for check in checks.values()), checks


@needs_llama_cpp
@pytest.mark.parametrize(
    ("key", "value", "index", "failing"),
    [
        ("llama.rope.freq_base", 1_000_000, 0, "Logits"),
        ("tokenizer.ggml.add_eos_token", True, 0, "Tokens"),
        ("tokenizer.ggml.token_type", gguf.TokenType.USER_DEFINED, 222, "Text"),  # the space
        ("tokenizer.ggml.bos_token_id", tiny.EOS, 0, "Prompt"),
        ("llama.attention.head_count", 1, 0, "Load"),
    ],
)
def test_a_wrong_file_fails(key, value, index, failing, llama, run):
    output = run(llama, format="gguf").output
    overwrite(output, key, value, index)
    assert failing in failures(output)


@needs_llama_cpp
def test_a_lost_end_token_fails(own_llama, run):
    (own_llama / "generation_config.json").write_text('{"eos_token_id": 9}')
    output = run(own_llama, format="gguf").output
    assert not failures(output)
    overwrite(output, "tokenizer.ggml.eot_token_id", tiny.EOS)
    assert failures(output) == {"Stop"}


def test_a_missing_server_says_how_to_install_it(llama, run, monkeypatch, tmp_path):
    output = run(llama, format="gguf").output
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MissingRuntimeError, match=r"llama-server.*conda-forge llama\.cpp"):
        bitlathe.verify(output, runtime="llama.cpp")


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize(
    ("model", "last_check"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "Answer"),
        ("ibm-granite/granite-4.0-350m", "Tool call"),
    ],
)
def test_a_real_model_passes_every_check(model, last_check, run):
    checks = outcomes(run(model, scheme="Q4_K_M").output)
    assert all(check.passed for check in checks.values()), checks
    assert "Paris" in checks[last_check].detail
