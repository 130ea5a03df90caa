"""No run writes a wrong model without saying so."""

import json
import re
import shlex

import pytest
import tiny
import torch
import transformers
from outputs import edit_json, edit_tensors, files
from test_cli import cli

import bitlathe
from bitlathe.errors import ModelError, OutputError, RecipeError
from bitlathe.hooks import hookimpl

MLP = "model.layers.0.mlp"
WILD = """
class Plugin(Base):
    @hookimpl
    def bitlathe_rescale_block(self, block):
        return {link: torch.full((len(link.channels),), 1 / 32) for link in block.links()}

MANIFEST = StepManifest(**ABOUT, calibration="inputs")
"""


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


@pytest.fixture
def fragile(tmp_path):
    """A model that one scale for each row ruins."""
    source = tiny.save(tiny.build(num_hidden_layers=3), tmp_path / "source")

    def add_outliers(stored):
        stored["model.layers.1.mlp.down_proj.weight"].mul_(100)[:, 3] = 1e4
        stored["model.layers.1.mlp.up_proj.weight"][3] = 0

    edit_tensors(source, add_outliers)
    return source


def test_ruin_is_withheld_until_it_is_forced(fragile, tmp_path, monkeypatch):
    output = tmp_path / "out"
    words = ["quantize", fragile, "--algo", "rtn", "--group-size", -1, "-o", output]
    for _ in range(2):
        done = cli(*words)
        assert done.exit_code == 1
        assert re.search(r"is ruined.* worst layers: model\.layers\.1\..*--force", done.stderr)
        assert [path.name for path in output.iterdir()] == [".bitlathe-work"]
        # From here on, neither a block nor the score may be computed again.
        monkeypatch.setattr("bitlathe._engine.network.Runner", None)

    done = cli(*words, "--force", "--json")
    assert done.exit_code == 0 and json.loads(done.stdout)["quality"]["ruined"]
    assert re.search(r"WARNING: .* IS RUINED.* worst layers: model\.layers\.1\.", done.stderr)
    assert not bitlathe.verify(output).problems and not (output / ".bitlathe-work").exists()


def test_ruin_is_still_ruin_in_another_format(fragile, run, tmp_path):
    output = run(fragile, group_size=-1, report_samples=1, force=True).output
    options = {"format": "auto_gptq", "quiet": True}
    with pytest.raises(RecipeError, match="is ruined"):
        bitlathe.convert(output, tmp_path / "other", **options)
    bitlathe.convert(output, tmp_path / "other", force=True, **options)
    assert "Do not use this model" in (tmp_path / "other/README.md").read_text()


def test_a_withheld_result_gets_the_template_as_it_is_by_then(fragile, run, tmp_path):
    with pytest.raises(RecipeError, match="is ruined"):
        run(fragile, tmp_path / "out", group_size=-1, report_samples=1)
    (fragile / "chat_template.jinja").write_text(f"Mended {tiny.TEMPLATE}")
    run(fragile, tmp_path / "out", group_size=-1, report_samples=1, force=True)
    assert (tmp_path / "out/chat_template.jinja").read_text().startswith("Mended")


def test_ruin_never_replaces_a_sound_output(fragile, llama, run):
    output = run(llama).output
    before = files(output)
    ruinous = {"group_size": -1, "report_samples": 1}
    with pytest.raises(RecipeError, match="is ruined"):
        run(fragile, output, overwrite=True, **ruinous)
    with pytest.raises(OutputError, match="--overwrite"):
        run(fragile, output, force=True, **ruinous)
    assert before.items() <= files(output).items()
    assert not run(llama, output, overwrite=True, report_samples=1).quality.is_ruined


def with_a_head_apart():
    """As PEFT's merge leaves a tied model whose output layer was trained."""
    model = tiny.build(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(tiny.build().lm_head.weight, False)
    return model


def logit_distance(output, model):
    ids = tiny.token_rows(2)
    expected = model(ids).logits
    return bitlathe.load(output, device="cpu")(ids).logits.dist(expected) / expected.norm()


@pytest.mark.parametrize("format", ["auto_round", "compressed_tensors", "gguf", "mlx"])
@pytest.mark.parametrize("is_saved", [True, False], ids=["a folder", "an object"])
def test_a_head_that_differs_from_its_tie_is_kept(format, is_saved, run, tmp_path):
    model = with_a_head_apart()
    if is_saved:
        result = run(tiny.save(model, tmp_path / "source"), format=format, bits=8)
    else:
        result = run(model, format=format, bits=8, tokenizer=tiny.tokenizer())
    assert logit_distance(result.output, model) < 0.03
    assert not json.loads((result.output / "config.json").read_text())["tie_word_embeddings"]
    assert "no longer tied" in " ".join(result.plan.notes)


def test_a_conversion_keeps_such_a_head_too(run, tmp_path):
    model = with_a_head_apart()
    output = run(tiny.save(model, tmp_path / "source"), bits=8, group_size=32).output
    edit_json(output / "config.json", lambda config: config.update(tie_word_embeddings=True))
    converted = bitlathe.convert(output, tmp_path / "gguf", format="gguf", quiet=True).output
    assert logit_distance(converted, model) < 0.03


def test_a_head_that_is_a_copy_stays_tied(run, tmp_path):
    source = tiny.save(tiny.build(tie_word_embeddings=True), tmp_path / "source")
    table = "model.embed_tokens.weight"
    edit_tensors(source, lambda stored: stored.update({"lm_head.weight": stored[table].clone()}))
    assert run(source, format="gguf").plan.layout.is_tied


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"])
def test_a_model_object_that_changes_stops_the_run(name, run, tmp_path):
    model = tiny.build()

    class Trainer:
        @hookimpl
        def bitlathe_block_finished(self):
            model.get_submodule(name).weight.data[0, 0] += 1

    with pytest.raises(ModelError, match=f"{name}.weight changed during the run"):
        run(model, tmp_path / "out", listeners=[Trainer()])
    assert not (tmp_path / "out/config.json").exists()


@pytest.fixture
def clamping(tmp_path):
    """A model whose values reach its clamp."""
    settings = {key: value for key, value in tiny.TEXT.items() if key != "head_dim"}
    torch.manual_seed(0)
    config = transformers.OlmoConfig(**settings, clip_qkv=8.0, initializer_range=0.1)
    model = transformers.OlmoForCausalLM(config).eval()
    for block in model.model.layers:
        block.self_attn.v_proj.weight[::4] *= 16
    return model, tiny.save(model, tmp_path / "source")


@pytest.mark.parametrize("step", ["rotate", "awq", "smoothquant"])
def test_a_step_leaves_out_what_a_clamp_would_change(step, clamping, run):
    model, source = clamping
    result = run(source, algo="gptq", steps=step, bits=8)
    assert logit_distance(result.output, model) < 2 * logit_distance(
        run(source, bits=8).output, model
    )


def test_a_rewriting_that_changes_the_output_is_refused(clamping, run, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe_rotate._structure._HUGE", 1.0)  # so that it misses the clamp
    with pytest.raises(RecipeError, match=r"rotate.* would move .* outputs by \d+%"):
        run(clamping[1], tmp_path / "out", steps="rotate", bits=8)
    assert not (tmp_path / "out").exists()


def test_scales_that_reach_a_clamp_are_undone(install, tmp_path, run):
    install("step", "wild", WILD)
    settings = {key: value for key, value in tiny.TEXT.items() if key != "head_dim"}
    torch.manual_seed(0)
    config = transformers.OlmoConfig(**settings, clip_qkv=12.0, initializer_range=0.1)
    model = transformers.OlmoForCausalLM(config).eval()
    result = run(tiny.save(model, tmp_path / "source"), algo="gptq", steps="wild", bits=8)
    (undone,) = (layers for note, layers in result.notes.items() if "left out" in note)
    assert undone == [f"model.layers.{n}.self_attn.o_proj" for n in range(2)]
    assert logit_distance(result.output, model) < 0.05
