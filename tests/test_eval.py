"""The figures, answers and exit status on which a checkpoint is shipped or not."""

import json
from types import SimpleNamespace

import pytest
import tiny
from huggingface_hub import ModelCard
from outputs import Recorder
from test_cli import cli

import bitlathe
from bitlathe._console import progress


@pytest.fixture
def pair(llama, run):
    return [run(llama, bits=bits).output for bits in (8, 2)]


def test_the_figures_are_those_of_the_loaded_model(pair):
    rows, output = tiny.token_rows(6), pair[1]
    p, q = (m(rows).logits[:, :-1].log_softmax(-1) for m in (tiny.build(), bitlathe.load(output)))
    kl = (p.exp() * (p - q)).sum(-1)
    quality = bitlathe.evaluate(output, dataset=rows, seqlen=48)
    assert quality.kl_divergence == pytest.approx(float(kl.mean()), rel=1e-3)
    assert quality.kl_standard_error == pytest.approx(float(kl.mean(1).std() / 6**0.5), rel=1e-2)
    p99 = kl.quantile(0.99, interpolation="higher")
    assert quality.kl_p99 == pytest.approx(float(p99), rel=1e-3)
    assert quality.size == (output / "model.safetensors").stat().st_size
    assert quality.bits_per_weight == 8 * quality.size / tiny.build().num_parameters()


def test_max_kl_fails_the_job_after_showing_all_side_by_side(pair):
    words = "eval", *pair, "--nsamples", 2, "--seqlen", 32
    done = cli(*words, "--max-kl", 0.01)
    assert done.exit_code == 3 and str(pair[1]) in done.stderr and str(pair[0]) not in done.stderr
    for title in ("Size", "Bits per weight", "KL divergence", "KL, 99th", "Top-1", "Perplexity"):
        assert title in done.stdout
    assert max(map(len, done.stdout.splitlines()[:9])) <= 100
    assert cli(*words, "--max-kl", 10).exit_code == 0
    assert "not negative" in cli(*words, "--max-kl", "nan").stderr


def test_it_shows_the_sources_answer_beside_each_checkpoints(pair):
    words = "eval", *pair, "--nsamples", 1, "--seqlen", 8, "--prompt", "[b]Hi"
    (fine,), (coarse,) = (row["answers"] for row in json.loads(cli(*words, "--json").stdout))
    ids = tiny.tokenizer()("<user>[b]Hi</s>", return_tensors="pt").input_ids
    reply = tiny.build().generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :]
    assert fine["source"] == tiny.tokenizer().decode(reply, skip_special_tokens=True).strip()
    assert coarse["answer"] == cli("generate", pair[1], "[b]Hi").stdout[:-1] != coarse["source"]
    assert "Prompt: [b]Hi" in cli(*words).stdout


def test_it_names_what_it_leaves_out_unless_quiet(pair, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a" * 40, "title": "b"}))
    assert "'title' is left out" in cli("eval", pair[0], "--dataset", data).stderr
    quiet = cli("eval", pair[0], "--dataset", data, "--quiet")
    assert "KL divergence" in quiet.stdout and not quiet.stderr


def test_a_run_scores_itself_on_rows_that_it_has_not_seen(llama, run, capsys):
    rows = tiny.token_rows(10)
    result = run(llama, algo="gptq", dataset=iter(rows), report_samples=2, quiet=False)
    expected = bitlathe.evaluate(result.output, dataset=rows[8:], seqlen=48).kl_divergence
    assert result.quality.on_own_data.kl_divergence == expected
    assert "On your data:" in capsys.readouterr().out
    assert f"calibration data | {expected:.4f}" in (result.output / "README.md").read_text()

    used_up = run(llama, algo="gptq", report_samples=1, listeners=[heard := Recorder()])
    assert used_up.quality.on_own_data is None and "used all of it" in " ".join(heard.notices)


@pytest.mark.parametrize(
    ("format", "library", "usage"),
    [("auto_round", "transformers", "vllm serve MODEL"), ("gguf", "gguf", "llama-")],
)
def test_the_hub_reads_the_card(format, library, usage, llama, run):
    result = run(llama, format=format, base_model="acme/tiny")
    card = ModelCard.load(result.output / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("acme/tiny", "quantized")
    assert card.data.library_name == library and usage in card.text
    assert f"{result.plan.quantized_share:.0%} of them are quantized" in card.text
    assert not list(result.output.glob(".*"))


def test_version_and_help():
    assert cli("--version").stdout.startswith("bitlathe 0.")
    for words in ([], ["quantize"], ["eval"], ["convert"], ["plugins"], ["plugins", "check"]):
        assert "<bool>" not in cli(*words, "--help").stdout


def test_the_first_block_does_not_set_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0, 40, 50]).__next__)
    monkeypatch.setattr(progress, "time", clock)
    listener = progress.Progress(quiet=False)
    for block in (1, 2):
        listener.bitlathe_block_finished(block, 8, resumed=False)
    assert capsys.readouterr().out == "Block 1 of 8\nBlock 2 of 8, 0:01:00 left\n"
