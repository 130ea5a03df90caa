"""GGUF files, as the gguf package, transformers and llama.cpp read them."""

import json
import re
import shlex
import subprocess

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf_sources import TEXT, needs_llama_cpp, save, trained_tokenizer
from readers import gguf_file, llama_cpp, llama_cpp_error
from tokenizers import AddedToken, pre_tokenizers

import bitlathe
from bitlathe.errors import ModelError, RecipeError
from bitlathe_gguf._end_tokens import KNOWN_BY_TEXT
from bitlathe_gguf._tokenizer import SPLITTERS

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0 + n / 4 for n in range(12)],
    "long_factor": [2.0 + n for n in range(12)],
    "partial_rotary_factor": 0.75,
}
TWO_ROPES = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = [
    ("llama", {}),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"rope_parameters": LINEAR}),
    ("qwen3", {"head_dim": 64}),
    ("gemma2", {}),
    ("gemma3_text", {"rope_parameters": TWO_ROPES}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 512}),
    ("granite", {"attention_bias": True}),
    ("granitemoehybrid", {}),
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("mixtral", {}),
    ("qwen3_moe", {}),
    ("granitemoe", {}),
]
FAMILY_SPLITTERS = {
    **dict.fromkeys(("mistral", "mixtral", "phi3"), "sentencepiece"),
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma3"), "gemma"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "qwen2"),
    **dict.fromkeys(("granite", "granitemoe"), "smollm"),
    "granitemoehybrid": "dbrx",
    "gpt_neox": "gpt-2",
}
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}[you]"


@pytest.mark.parametrize(
    "options", [{}, {"bits": 8, "lm_head": True}, {"ignore": "self_attn"}], ids=str
)
def test_the_gguf_package_reads_our_weights(options, run, tmp_path):
    source = save(tmp_path / "source", "qwen2")
    result = run(source, format="gguf", algo="gptq", **options)
    assert not list(result.output.glob("*.safetensors"))
    ours = bitlathe.load(result.output, device="cpu").state_dict()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    stored = {t.name: t for t in gguf.GGUFReader(result.output / "model.gguf").tensors}
    assert len(stored) == len(ours)
    for name, weight in ours.items():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), weight.numpy())
    planned = bitlathe.plan(source, format="gguf", **options).output_bytes
    assert 0 < planned - (result.output / "model.gguf").stat().st_size < 60_000


def test_it_holds_the_codes_of_any_other_format(run, tmp_path):
    options = {"format": "gguf,auto_round", "gguf_embeddings": "float", "algo": "lathe"}
    result = run(save(tmp_path / "source"), **options)
    converted = bitlathe.convert(
        result.others[0].output,
        tmp_path / "again",
        format="gguf",
        quiet=True,
    )
    first, *rest = (
        bitlathe.load(r.output, device="cpu").state_dict()
        for r in (result, *result.others, converted)
    )
    assert all(torch.equal(first[name], other[name]) for other in rest for name in first)


@needs_llama_cpp
@pytest.mark.parametrize(("family", "changes"), MODELS, ids=str)
def test_llama_cpp_gives_our_logits(family, changes, run, tmp_path):
    source = save(tmp_path / "source", family, **changes)
    assert llama_cpp_error(run(source, format="gguf").output, TEXT, tmp_path) < 0.03

    # In float, and by the file's own account of the model, it is the source.
    path = gguf_file(run(source, scheme="F16").output).rename(tmp_path / "alone.gguf")
    assert llama_cpp_error(path, TEXT, tmp_path) < 0.005
    quality = bitlathe.evaluate(path, source=source, nsamples=1, seqlen=64, device="cpu")
    assert quality.kl_divergence < 1e-5


@pytest.mark.parametrize(("family", "changes"), [*MODELS, ("gemma3", {})], ids=str)
def test_llama_cpp_has_the_tokens_the_template_and_the_end(family, changes, run, tmp_path):
    splitter = FAMILY_SPLITTERS.get(family, "llama-bpe")
    source = save(tmp_path / "source", family, splitter, CHAT, **changes)
    path = gguf_file(run(source, format="gguf").output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chat = [{"role": "user", "content": "The lathe's 1234 spindles"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    words = ["--jinja", "-cnv", "--single-turn", "-n", "2", "-t", "1"]
    words += ["--prompt-cache", tmp_path / "session"]
    llama_cpp("llama-completion", "-m", path, "-p", chat[0]["content"], *words)
    _magic, _version, count, *ids = np.fromfile(tmp_path / "session", np.int32, 200).tolist()
    expected = tokenizer(text).input_ids
    assert count >= len(expected) - 1 and ids[:count] == expected[:count]
    log = llama_cpp("llama-tokenize", "-m", path, "-p", "a", "--ids")
    assert re.search(rf"EOG token += {tokenizer.eos_token_id} ", log)


@needs_llama_cpp
@pytest.mark.parametrize("splitter", [*SPLITTERS.values(), "dbrx", "sentencepiece", "gemma"])
def test_llama_cpp_gives_our_tokens(splitter, run, tmp_path):
    output = run(save(tmp_path / "source", splitter=splitter), format="gguf").output
    words = ["llama-tokenize", "-m", output / "model.gguf", "-p", TEXT, "--ids", "--log-disable"]
    expected = transformers.AutoTokenizer.from_pretrained(output)(TEXT).input_ids
    assert json.loads(subprocess.check_output(words)) == expected


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("gpt2", {}, "model type gpt2"),
        ("gpt_oss", {}, "model type gpt_oss"),
        ("llama", {"bits": 3}, "3-bit.*Use --scheme Q3_K"),
        ("llama", {"asym": True}, "asymmetric"),
        ("llama", {"group_size": 64}, "groups of 64"),
    ],
)
def test_the_plan_refuses_what_it_cannot_hold(family, options, words, saved):
    with pytest.raises(RecipeError, match=f"gguf cannot hold.*{words}"):
        bitlathe.plan(saved(family), format="gguf", **options)


@needs_llama_cpp
@pytest.mark.parametrize(("name", "strips"), [("my-Phi3-student", False), ("tuned", True)])
def test_the_folders_name_does_not_change_the_tokens(name, strips, run, tmp_path):
    source = save(tmp_path / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    needed = ["<unk>", "<s>", "</s>", "<|endoftext|>"] * strips
    tokenizer.add_tokens([*needed, AddedToken("<|user|>", rstrip=strips)], special_tokens=True)
    tokenizer.save_pretrained(source)
    path, text = run(source, format="gguf").output / "model.gguf", "<|user|>\n a lathe"
    words = ["llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable"]
    assert json.loads(subprocess.check_output(words)) == tokenizer(text).input_ids


def test_a_float_scheme_quantizes_nothing(llama, run, tmp_path):
    with pytest.raises(RecipeError, match="F16 is float"):
        bitlathe.plan(llama, scheme="F16", bits=4)
    with pytest.raises(RecipeError, match="Nothing is quantized"):
        bitlathe.plan(llama, scheme="F16", format="gguf,mlx")
    with pytest.raises(RecipeError, match="Nothing is quantized"):
        bitlathe.convert(run(llama, scheme="F16").output, tmp_path / "other", format="mlx")
    with pytest.raises(RecipeError, match="gguf cannot hold a quantized KV cache"):
        bitlathe.plan(llama, scheme="Q4_0", kv_cache="fp8")


def test_an_unknown_tokenizer_and_a_cut_file(run, tmp_path):
    source = save(tmp_path / "source")
    path = run(source, format="gguf").output / "model.gguf"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ModelError, match="truncated"):
        bitlathe.verify(path.parent)
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save_pretrained(source)
    with pytest.raises(ModelError, match="split text"):
        bitlathe.plan(source, format="gguf")


def with_end_tokens(folder, ids, file="generation_config.json"):
    """A model whose tokenizer ends with 257, and has the texts that llama.cpp knows from 258 on."""
    tiny.build().save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(KNOWN_BY_TEXT), special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(settings | {"eos_token_id": ids}))
    return folder


def declared_end_tokens(output):
    fields = gguf.GGUFReader(output / "model.gguf").fields
    keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
    return [fields[key].contents() for key in keys if key in fields]


@pytest.mark.parametrize(
    ("file", "ids", "declared"),
    [
        ("generation_config.json", [0, 9], [tiny.EOS, 0, 9]),
        ("config.json", [0, 9], [tiny.EOS, 0, 9]),
        ("generation_config.json", 9, [tiny.EOS, 9]),
        ("generation_config.json", None, [tiny.EOS]),
        ("generation_config.json", [258, 259, 0, 260, tiny.EOS, 9], [tiny.EOS, 0, 9]),
    ],
    ids=str,
)
def test_every_end_token_is_declared(file, ids, declared, run, tmp_path):
    result = run(with_end_tokens(tmp_path / "source", ids, file), format="gguf")
    assert declared_end_tokens(result.output) == declared
    assert not any("token" in note for note in result.plan.notes)


def test_llama_cpp_stops_at_every_end_token(run, tmp_path):
    ids = [*range(tiny.EOS, tiny.EOS + len(KNOWN_BY_TEXT)), 0, 9]
    source = with_end_tokens(tmp_path / "source", ids)
    output = run(source, format="gguf").output
    log = llama_cpp("llama-tokenize", "-m", output / "model.gguf", "-p", "a", "--ids")
    assert {int(number) for number in re.findall(r"EOG token += (\d+)", log)} == set(ids)


def test_end_tokens_that_do_not_fit_are_named(run, tmp_path):
    source = with_end_tokens(tmp_path / "source", [0, 9, 32, 33, 999])
    for plan in (
        bitlathe.plan(source, format="auto_round,gguf"),
        run(source, format="gguf").plan,
    ):
        crowded_out, invalid = (note for note in plan.notes if "token" in note)
        assert crowded_out.endswith("leaves out: 32 ('A'), 33 ('B').")
        assert invalid.endswith("left out: 999.")


def test_the_usage_line_runs(llama, run, tmp_path):
    result = run(llama, tmp_path / "a folder", format="gguf")
    words = shlex.split(result.plan.runtimes[0].usage_for(str(result.output)))
    # A random model's bytes are no UTF-8, which the chat parser dies of.
    words += ["--single-turn", "-p", "Hello", "-n", "1", "--grammar", 'root ::= "a"']
    assert "Generation:" in llama_cpp(*words)


def test_rounding_the_embeddings_of_a_conversion_takes_lossy(llama, run, tmp_path):
    source = run(llama, group_size=32).output
    options = {"format": "gguf", "gguf_embeddings": "q8_0", "quiet": True}
    with pytest.raises(RecipeError, match="pass --lossy"):
        bitlathe.convert(source, tmp_path / "gguf", **options)
    output = bitlathe.convert(source, tmp_path / "gguf", lossy=True, **options).output
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(output / "model.gguf").tensors}
    assert types["token_embd.weight"] == "Q8_0"


@pytest.mark.parametrize("family", ["gemma3", "llava", "idefics3"])
def test_a_multimodal_model_gives_its_language_model(family, saved, run, tmp_path):
    result = run(saved(family), scheme="Q8_0")
    assert any("only the language model" in note for note in result.plan.notes)
    assert llama_cpp_error(result.output, "lathe", tmp_path) < 0.03
    assert bitlathe.evaluate(result.output, nsamples=1, seqlen=64).kl_divergence < 0.01


def test_the_file_and_the_summary_carry_the_name(llama, run, capsys):
    output = run(llama, scheme="q4_k_m", quiet=False).output
    assert " as Q4_K_M, with " in "".join(capsys.readouterr())
    kind = gguf.GGUFReader(output / "model-Q4_K_M.gguf").fields["general.file_type"].contents()
    assert kind == gguf.LlamaFileType.MOSTLY_Q4_K_M

    run(llama, output, scheme="Q5_0", overwrite=True)
    assert gguf_file(output).name == "model-Q5_0.gguf"
