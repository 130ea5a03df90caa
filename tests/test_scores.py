"""A score must not flatter a broken checkpoint, nor condemn a sound one."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from outputs import Recorder, edit_json, edit_tensors
from test_cli import cli

import bitlathe
from bitlathe._engine import device, runner
from bitlathe._jobs.evaluate import RunScorer
from bitlathe.contracts import Quality
from bitlathe.errors import BitlatheError, ModelError

FEW = {"nsamples": 1, "seqlen": 32, "device": "cpu"}
DEFAULT_SCORE = {"report_samples": None}


@pytest.fixture(scope="module")
def sound(saved, tmp_path_factory):
    output = tmp_path_factory.mktemp("sound") / "out"
    return bitlathe.quantize(saved(), output, algo="rtn", bits=8, device="cpu", quiet=True)


@pytest.fixture
def checkpoint(sound, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(sound.output, tmp_path / "checkpoint")


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_run_without_calibration_scores_itself(sound):
    assert sound.quality.verdict == "practically the same as the source"
    assert sound.quality == bitlathe.evaluate(sound.output, nsamples=1, seqlen=256, device="cpu")


def test_a_model_without_a_tokenizer_is_scored_on_random_ids(own_llama, run):
    for path in own_llama.glob("tokenizer*"):
        path.unlink()
    fine = run(own_llama, bits=8, listeners=[heard := Recorder()], **DEFAULT_SCORE).quality
    coarse = run(own_llama, bits=3, **DEFAULT_SCORE).quality
    assert fine.text == "random ids" and "random ids" in " ".join(heard.notices)
    assert 0 < 100 * fine.kl_divergence < coarse.kl_divergence


def test_only_a_conversion_that_may_round_is_scored(own_llama, run, tmp_path):
    # Otherwise another test's copy of the same weights would serve as the source.
    edit_tensors(own_llama, lambda stored: stored["model.norm.weight"].mul_(1.01))
    first = run(own_llama, bits=3).output

    def convert(name, **options):
        return bitlathe.convert(first, tmp_path / name, format="auto_gptq", quiet=True, **options)

    assert convert("exact").quality is None
    against_source = convert("lossy", lossy=True).quality
    assert against_source.reference == "the source" and against_source.kl_divergence > 0.005
    shutil.rmtree(own_llama)
    alone = convert("alone", lossy=True).quality
    assert alone.verdict == "practically the same as the checkpoint that it was converted from"


def test_low_agreement_ruins_only_a_source_that_is_sure(llama, run):
    unsure = run(llama, bits=2, **DEFAULT_SCORE).quality
    assert unsure.top1_agreement < 0.35 and not unsure.is_ruined
    assert replace(unsure, kl_of_a_guess=8).is_ruined


def test_the_worst_figure_decides():
    good = Quality(512, None, None, 0.001, 1.0, {})
    assert good.is_close and not good.is_ruined
    assert replace(good, cosine_similarity=0.81).verdict == "much worse than the source"
    assert replace(good, kl_divergence=math.nan).is_ruined
    assert replace(good, on_own_data=replace(good, kl_divergence=3)).is_ruined


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("model.norm.weight", lambda t: t * 1000, "no longer behaves"),
        ("model.norm.weight", lambda t: t * 1e20, "no longer behaves"),
        ("model.norm.weight", lambda t: t * 2e38, "outputs hold NaN or infinity"),
        ("model.norm.weight", lambda t: t * math.nan, "NaN or infinity"),
        ("model.layers.0.mlp.up_proj.scales", lambda t: t * math.nan, "NaN or infinity"),
        ("lm_head.weight", lambda t: t.flip(0), "no longer behaves"),
    ],
)
def test_ruin_is_called_so_in_valid_json(name, change, words, sound, checkpoint):
    edit_tensors(checkpoint, lambda stored: stored.update({name: change(stored[name])}))
    command = "eval", checkpoint, sound.output, "--nsamples", 1, "--seqlen", 64
    broken, intact = strict_json(cli(*command, "--json").stdout)
    assert broken["ruined"] and words in broken["verdict"] and not intact["ruined"]
    shown = cli(*command, "--max-kl", 0.1)
    assert shown.exit_code == 3 and "ruined" in shown.stdout and "Top-1" in shown.stdout


def test_a_checkpoint_that_does_not_run_is_ruined_and_not_unscored(llama, run, monkeypatch):
    score = RunScorer.__call__

    def damage_then_score(scorer, folder, *sizes):
        edit_tensors(folder, lambda stored: stored["model.norm.weight"].fill_(math.nan))
        return score(scorer, folder, *sizes)

    monkeypatch.setattr(RunScorer, "__call__", damage_then_score)
    result = run(llama, force=True, **DEFAULT_SCORE)
    assert result.quality.is_ruined and "model.norm.weight" in result.quality.fault
    card = (result.output / "README.md").read_text()
    assert "Do not use this model" in card and str(result.output.parent) not in card
    assert strict_json((result.output / "report.json").read_text())["quality"]["ruined"]
    assert "ruined" in (result.output / "report.html").read_text()
    with pytest.raises(BitlatheError, match=r"model\.norm\.weight"):
        run(llama, **DEFAULT_SCORE)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 128}, r"width .*\(128 against 64\)"),
        ({"num_hidden_layers": 3}, "depth"),
        ({"vocab_size": 400}, "vocabulary"),
    ],
)
def test_a_source_of_another_shape_is_named(change, words, sound, saved):
    with pytest.raises(ModelError, match=f"another {words}.*--source"):
        bitlathe.evaluate(sound.output, source=saved(**change), **FEW)


def in_file(name, change):
    return lambda folder: edit_json(folder / name, change)


def scramble(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocabulary, reversed(vocabulary.values()), strict=True))


def swap_rare_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]


def set_in(name, **values):
    return in_file(name, lambda document: document.update(values))


DAMAGES = {
    "ruined: its tokenizer gives tokens other ids": in_file("tokenizer.json", scramble),
    "ruined: its tokenizer does not load": lambda f: (f / "tokenizer.json").write_text("{"),
    "renumbers '^'": in_file("tokenizer.json", swap_rare_tokens),
    "splits text": set_in("tokenizer.json", normalizer={"type": "Lowercase"}),
    "decodes to other text": set_in("tokenizer.json", decoder=None),
    "special tokens round": set_in("tokenizer.json", post_processor=None),
    "eos_token is not '</s>'": set_in("tokenizer_config.json", eos_token="<s>"),
    "stops at token 257": set_in("generation_config.json", eos_token_id=3),
    "another chat template": lambda f: (f / "chat_template.jinja").write_text("{{ messages }}"),
    "lost the chat template": lambda f: (f / "chat_template.jinja").unlink(),
    "has no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_another_tokenizer_is_never_the_same(words, checkpoint):
    DAMAGES[words](checkpoint)
    done = cli("eval", checkpoint, "--nsamples", 1, "--seqlen", 16, "--json", "--max-kl", 1)
    (row,) = strict_json(done.stdout)
    assert words in row["verdict"] and "practically" not in row["verdict"]
    assert done.exit_code == 3 and row["kl_divergence"] < 0.001


def test_an_open_prompt_and_a_further_end_token_are_no_differences(own_llama, run):
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.save_pretrained(own_llama)
    assert tokenizer.from_pretrained(own_llama)("a").input_ids[-1] == tiny.EOS
    set_in("generation_config.json", eos_token_id=3)(own_llama)
    result = run(own_llama, bits=8, **DEFAULT_SCORE)
    assert tokenizer.from_pretrained(result.output)("a").input_ids[-1] != tiny.EOS
    quality = result.quality
    assert quality.verdict == "practically the same as the source"


def test_a_device_that_prefers_bfloat16_scores_the_same(sound, monkeypatch):
    expected, seen = bitlathe.evaluate(sound.output, **FEW), set()

    def as_on_a_gpu(where, mixed=None):
        seen.add(
            (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)
        )
        return device.precision(where, mixed is not False)

    monkeypatch.setattr(runner, "precision", as_on_a_gpu)
    monkeypatch.setattr("bitlathe._engine.stream.precision", as_on_a_gpu)
    with torch.backends.flags(fp32_precision="tf32"):
        assert bitlathe.evaluate(sound.output, **FEW) == expected
        assert seen == {("ieee", "ieee")} and torch.backends.cuda.matmul.fp32_precision == "tf32"
