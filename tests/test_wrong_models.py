"""No run writes a wrong model without saying so."""

import json
import re
import shlex

import pytest
import tiny
import torch
from outputs import edit_tensors
from test_cli import cli

import bitlathe
from bitlathe.errors import RecipeError

MLP = "model.layers.0.mlp"


def rescale(folder, factor):
    """The same model, with one layer tiny or huge."""

    def change(stored):
        stored[f"{MLP}.up_proj.weight"].mul_(factor)
        stored[f"{MLP}.down_proj.weight"].div_(factor)

    edit_tensors(folder, change)


def cosine(output):
    ids = tiny.token_rows(2)
    ours, source = bitlathe.load(output, device="cpu")(ids).logits, tiny.build()(ids).logits
    return torch.cosine_similarity(ours.flatten(), source.flatten(), 0)


@pytest.mark.parametrize("algo", ["rtn", "lathe"])
@pytest.mark.parametrize("bits", [4, 8])
def test_small_scales_that_float16_holds_are_kept(bits, algo, llama, own_llama, run):
    rescale(own_llama, 2**-13)
    small, usual = (run(model, algo=algo, bits=bits) for model in (own_llama, llama))
    name = f"{MLP}.up_proj"
    assert small.weight_errors[name] < 1.3 * usual.weight_errors[name]
    assert 1 - cosine(small.output) < 1.3 * (1 - cosine(usual.output))


@pytest.mark.parametrize(("factor", "cause"), [(2**-20, "too small"), (2**28, "too large")])
def test_a_layer_past_the_scales_range_is_named_with_ways_out(
    factor, cause, own_llama, run, tmp_path
):
    rescale(own_llama, factor)
    with pytest.raises(RecipeError, match=f"up_proj cannot be stored.*{cause}") as refusal:
        run(own_llama, tmp_path / "out", bits=8)
    assert "--format compressed_tensors, which holds it" in str(refusal.value)
    assert cosine(run(own_llama, bits=8, format="compressed_tensors").output) > 0.999

    ignored = []
    for _ in range(2):  # down_proj may be out of range too
        flags = re.search(r"--ignore [^;]*(?=\. --force)", str(refusal.value))[0]
        ignored += shlex.split(flags)[1::2]
        try:
            output = run(own_llama, bits=8, ignore=ignored).output
        except RecipeError as error:
            refusal.value.args = error.args
    assert cosine(output) > 0.999
    assert any(cause in note for note in run(own_llama, bits=8, force=True).notes)


def test_a_run_prints_its_score_in_words(llama, tmp_path):
    words = ["quantize", llama, "--algo", "rtn", "--bits", 8, "--report-samples", 1]
    done = cli(*words, "-o", tmp_path / "out")
    assert re.search(
        r"Score: +practically the same as the source.* KL divergence of 0.00", done.stdout
    )
    assert "RUINED" not in done.output
    assert "To do better" not in done.output
    assert "practically the same" in cli("eval", tmp_path / "out", "--nsamples", 1).stdout


def test_ruin_is_warned_of_with_the_worst_layers(saved, tmp_path):
    source = tiny.save(tiny.build(num_hidden_layers=3), tmp_path / "source")

    def add_outliers(stored):
        stored["model.layers.1.mlp.down_proj.weight"].mul_(100)[:, 3] = 1e4
        stored["model.layers.1.mlp.up_proj.weight"][3] = 0

    edit_tensors(source, add_outliers)
    words = ["quantize", source, "--algo", "rtn", "--group-size", -1, "--report-samples", 1]
    done = cli(*words, "-o", tmp_path / "out", "--json")
    assert json.loads(done.stdout)["quality"]["ruined"]
    assert re.search(r"WARNING: .* IS RUINED.* worst layers: model\.layers\.1\.", done.stderr)
    assert "To do better: use more bits" in cli(*words, "-o", tmp_path / "again").stdout
