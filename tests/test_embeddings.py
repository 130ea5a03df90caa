"""The embeddings and the output layer, as planned layers."""

import subprocess
import sys

import pytest
import tiny
import torch
from outputs import Recorder, divergence, tensors

import bitlathe
from bitlathe._plan import tables
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl

TABLE = "model.embed_tokens"
DATA = {"dataset": tiny.token_rows(32), "nsamples": 32, "seqlen": 48, "batch_size": 16}
PEEK = """
class Plugin(Base):
    @hookimpl
    def bitlathe_tune_model(self, network):
        logits = dict(network.forward(range(16), network.floats))
        torch.save(torch.stack([*logits.values()]), PATH)

MANIFEST = StepManifest(**ABOUT, calibration="inputs", features=GRID_FEATURES)
"""
RECIPE = {
    "quant_stage": {
        "quant_modifiers": {
            "QuantizationModifier": {
                "ignore": ["lm_head"],
                "config_groups": {
                    "layers": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
                    "table": {
                        "targets": ["Embedding"],
                        "weights": {"num_bits": 8, "group_size": 32},
                    },
                },
            }
        }
    }
}


@pytest.fixture
def tied(saved):
    return saved(tie_word_embeddings=True)


def bits_of(plan):
    tables = (layer for layer in plan.layers if not layer.spec.block)
    return {layer.spec.name: layer.scheme and layer.scheme.bits for layer in tables}


@pytest.mark.parametrize(
    ("options", "is_tied", "head", "table"),
    [
        ({"format": "mlx"}, False, 4, 4),
        ({"format": "mlx"}, True, None, 4),
        ({"format": "mlx", "embedding_bits": 6}, False, 6, 6),
        ({"format": "mlx", "embedding_bits": 16}, False, None, None),
        ({"format": "mlx", "ignore": "lm_head"}, True, None, None),
        ({"format": "mlx", "ignore": "embed_tokens"}, False, 4, None),
        ({"format": "mlx", "layer": "lm_head:bits=8"}, True, None, 8),
        ({"format": "mlx", "layer": "model:bits=3"}, False, 4, 4),
        ({"format": "gguf"}, False, 8, 8),
        ({"format": "gguf", "gguf_embeddings": "float"}, False, None, None),
        ({"format": "compressed_tensors", "embedding_bits": 8}, False, 8, 8),
        ({"format": "compressed_tensors", "layer": "embed_tokens:bits=3"}, False, None, 3),
        ({"format": "compressed_tensors", "lm_head": True}, True, None, 4),
        ({"scheme": "NVFP4", "embedding_bits": 8}, False, 8, 8),
        ({"recipe": RECIPE}, True, None, 8),
    ],
    ids=str,
)
def test_who_decides_their_bits(options, is_tied, head, table, saved):
    plan = bitlathe.plan(saved(tie_word_embeddings=is_tied), **options)
    assert bits_of(plan) == {"lm_head": head, TABLE: table}


@pytest.mark.parametrize("format", ["auto_round", "compressed_tensors"])
def test_other_formats_plan_as_before(format, llama):
    assert bits_of(bitlathe.plan(llama, format=format, ignore="embed_tokens")) == {"lm_head": None}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"embedding_bits": 8}, "cannot hold quantized embeddings. Use --format compressed_t"),
        ({"format": "mlx", "embedding_bits": 12}, "from 1 to 8, or 16"),
        ({"format": "mlx", "layer": "embed_tokens:algo=gptq"}, "simply rounded"),
        ({"scheme": "W8A8", "layer": "embed_tokens:scheme=W8A8"}, "inputs are tokens"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **options)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_plan_says_who_loads_a_recipes_embeddings(is_tied, saved, run, readers):
    result = run(saved(tie_word_embeddings=is_tied), recipe=RECIPE, force=True)
    stored = tensors(result.output)
    assert stored[f"{TABLE}.weight_packed"].shape == (tiny.VOCABULARY, 16)
    assert f"{TABLE}.weight" not in stored and ("lm_head.weight" in stored) != is_tied
    readers.check_verdict(result)
    refusing = {runtime.name for runtime in result.plan.runtimes if runtime.refusal}
    assert ("vLLM" in refusing) == is_tied


def test_a_tied_head_shares_the_codes(tied, run):
    model = bitlathe.load(run(tied, format="mlx", algo="lathe", bits=2).output, device="cpu")
    assert model.lm_head.weight.equal(model.model.embed_tokens.weight)
    assert len(model.lm_head.weight[0].unique()) <= 4


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_is_solved_with_its_hessian(is_tied, run, tmp_path):
    model = tiny.build(tie_word_embeddings=is_tied)
    model.model.norm.weight[8:] *= 0.1  # so that the other columns can take up the errors
    source = tiny.save(model, tmp_path / "source")
    options = {"format": "mlx", "bits": 8, "layer": "lm_head:bits=3", "observer": "mse"}
    solved = run(source, algo="lathe", **options, **DATA)
    assert divergence(solved) < 0.8 * divergence(run(source, **options))


@pytest.mark.parametrize("algo", ["gptq", "lathe"])
def test_runs_of_rows_give_the_whole_tables_result(algo, llama, run, monkeypatch):
    whole = run(llama, format="mlx", algo=algo)
    monkeypatch.setattr(tables, "_RUN_ELEMENTS", 1)
    heights = []

    class Spy:
        @hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self, block):
            heights.extend(len(k.weight) for name, k in block.layers.items() if name == "lm_head")

    parts = run(llama, format="mlx", algo=algo, listeners=[Spy()])
    assert heights == [128, 128, 32]
    assert parts.weight_errors == pytest.approx(whole.weight_errors, rel=1e-3)
    one, other = (tensors(result.output)["lm_head.weight"] for result in (whole, parts))
    assert (one.view(torch.int32) == other.view(torch.int32)).float().mean() > 0.98


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize("is_tied", [False, True])
def test_it_resumes_at_the_tables(is_tied, stop, saved, run, tmp_path):
    class Stop:
        @hookimpl
        def bitlathe_block_finished(self, finished):
            if finished == stop:
                raise KeyboardInterrupt

    source, options = saved(tie_word_embeddings=is_tied), {"format": "mlx", "algo": "lathe"}
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "out", listeners=[Stop()], **options)
    resumed = run(source, tmp_path / "out", listeners=[heard := Recorder()], **options)
    assert sum(heard.resumed) == stop
    files = [r.output / "model.safetensors" for r in (resumed, run(source, **options))]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_tuning_step_sees_the_packed_tables(is_tied, saved, run, tmp_path, install):
    install("step", "peek", PEEK.replace("PATH", repr(str(tmp_path / "logits.pt"))))
    source = saved(tie_word_embeddings=is_tied)
    result = run(source, format="mlx", embedding_bits=2, algo="gptq", steps="peek", **DATA)
    expected = bitlathe.load(result.output, device="cpu")(DATA["dataset"][:16]).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_conversion_unpacks_tables_that_the_format_lacks(is_tied, saved, run, tmp_path):
    source = run(saved(tie_word_embeddings=is_tied), format="gguf").output
    converted = bitlathe.convert(source, tmp_path / "other", format="auto_round", quiet=True)
    assert any("stored in float32" in note for note in converted.plan.notes)
    one, other = (bitlathe.load(f, device="cpu").state_dict() for f in (source, converted.output))
    assert all(one[name].equal(other[name]) for name in one)


def test_the_summary_names_the_flag_for_large_float_embeddings(llama, saved, run, capsys):
    run(llama, quiet=False)
    advice = "8 packs them, if your runtime loads --format compressed_tensors or gguf or mlx."
    assert advice in "".join(capsys.readouterr())
    assert bitlathe.plan(llama, format="mlx").size_advice is None
    assert "packs them." in bitlathe.plan(llama, format="mlx", embedding_bits=16).size_advice
    tied = bitlathe.plan(saved(tie_word_embeddings=True), format="compressed_tensors")
    assert tied.size_advice.endswith("loads --format gguf or mlx.")
    assert "--lm-head" in bitlathe.plan(llama, format="mlx", lm_head=False).size_advice
    assert bitlathe.plan(saved(intermediate_size=4096)).size_advice is None


PEAK = """
import sys, bitlathe, torch
rows = torch.randint(256, (4, 256))
data = {"dataset": rows, "seqlen": 256, "report_samples": 0}
bitlathe.quantize(*sys.argv[1:], format="mlx", quiet=True, **data)
# Unlike getrusage's, this peak does not start from the parent's.
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


@pytest.mark.long
def test_a_vocabulary_of_260_000_takes_bounded_memory(tmp_path):
    peaks = []
    for size in (65_000, 260_000):
        changes = {"hidden_size": 512, "vocab_size": size, "tie_word_embeddings": True}
        source = tiny.save(tiny.build(**changes).bfloat16(), tmp_path / f"{size}")
        words = [sys.executable, "-c", PEAK, source, tmp_path / f"out-{size}"]
        peaks.append(int(subprocess.check_output(words)))
    # Calibration starts with the embeddings in float32, read from 16 bits.
    assert (peaks[1] - peaks[0]) / (195_000 * 512) < 6


def test_a_tied_output_layer_is_called_float_only_when_its_table_is(saved, run, capsys):
    tied = saved(tie_word_embeddings=True)
    run(tied, format="mlx", quiet=False)
    assert "tied to the embeddings" not in "".join(capsys.readouterr())
    run(tied, quiet=False)
    assert "in float: tied to the embeddings" in "".join(capsys.readouterr())
