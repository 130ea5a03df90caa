"""distill tunes what is stored in float, against the source's next token."""

import pytest
import tiny
import torch
from outputs import Recorder, divergence, files, tensors

import bitlathe
from bitlathe._engine.tuning import _WholeModel
from bitlathe.contracts import Floats
from bitlathe.errors import BitlatheError
from bitlathe.hooks import hookimpl
from bitlathe_distill._teacher import Teacher

DATA = {"dataset": tiny.token_rows(24), "nsamples": 24, "seqlen": 48, "batch_size": 8}
PROBE = """
class Plugin(Base):
    @hookimpl
    def bitlathe_tune_model(self, network):
        torch.probe(network)

MANIFEST = StepManifest(**ABOUT, calibration="inputs", features=GRID_FEATURES)
"""


@pytest.fixture
def probe(install, run, monkeypatch):
    """probe(function, model, **options) calls the function with a run's network."""
    install("step", "probe", PROBE)

    def call(function, model, **options):
        monkeypatch.setattr(torch, "probe", function, raising=False)
        return run(model, steps="probe", **DATA | {"nsamples": 2} | options)

    return call


def test_it_lowers_the_divergence_on_unseen_text_and_keeps_the_codes(llama, run, readers):
    plain, tuned = run(llama, bits=2), run(llama, bits=2, steps="distill", **DATA)
    assert divergence(tuned) < 0.95 * divergence(plain)
    before, after = tensors(plain.output), tensors(tuned.output)
    for name in before:
        assert after[name].equal(before[name]) != name.endswith((".scales", "norm.weight")), name
    assert readers.fault(tuned) is None


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"scheme": "NVFP4A16"}),
        ("qwen2", {"format": "mlx", "bits": 2}),
        ("gpt2", {"format": "auto_gptq", "bits": 2}),
        ("llama", {"format": "gguf", "scheme": "Q4_1"}),
        ("llama", {"scheme": "W8A8", "bits": 4, "force": True}),
    ],
)
def test_the_checkpoint_is_what_was_measured(family, options, saved, probe):
    seen = {}

    def move_everything(network):
        def moved(block):
            own = vars(network.floats(block))
            return Floats(*({n: 1.25 * t for n, t in kind.items()} for kind in own.values()))

        seen["before"] = dict(network.forward([0], network.floats))[0]
        seen["after"] = dict(network.forward([0], moved))[0]
        network.keep(moved, 1)

    output = probe(move_everything, saved(family), **options).output
    logits = bitlathe.load(output, device="cpu")(DATA["dataset"][:1]).logits[0]
    assert logits.dist(seen["after"]) < 0.02 * logits.dist(seen["before"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"format": "mlx", "embedding_bits": 16}),
        ("qwen3_moe", {"scheme": "FP8_DYNAMIC", "layer": "*:inputs=float", "force": True}),
        ("llama", {"format": "auto_gptq", "algo": "gptq", "actorder": "dynamic"}),
    ],
)
def test_gradients_predict_the_change_in_the_loss(family, options, saved, probe, monkeypatch):
    monkeypatch.setattr("bitlathe.contracts.GridLimits.fit", lambda self, grid, scheme: grid)
    monkeypatch.setattr("bitlathe._model.model.Model.as_stored", lambda self, name, own: own)
    checked = []

    def check(network):
        teacher = Teacher(network, top=16)
        gradients = dict(network.backward(teacher.loss, [0, 1], network.floats))

        def loss_after(kind, change):
            def moved(block):
                values = vars(floats := network.floats(block))[kind]
                for name, slope in vars(gradients[block])[kind].items():
                    values[name] = values[name] + change * slope
                return floats

            return sum(teacher.divergence(*pair) for pair in network.forward([0, 1], moved))

        for kind in ("scales", "offsets", "vectors"):
            slopes = [slope for own in gradients.values() for slope in vars(own)[kind].values()]
            if size := sum(float(slope.square().sum()) for slope in slopes):
                step = 0.02 * loss_after(kind, 0) / size
                change = loss_after(kind, step) - loss_after(kind, -step)
                assert change == pytest.approx(2 * step * size, rel=0.1), kind
                checked.append(kind)

    probe(check, saved(family), **options)
    assert len(checked) == 2 + (options.get("format") == "mlx")


def test_with_every_token_kept_the_loss_is_the_kl_divergence(llama, probe):
    found = []

    def check(network):
        source, own = (dict(network.forward([0], f))[0] for f in (None, network.floats))
        exact = (source.softmax(-1) * (source.log_softmax(-1) - own.log_softmax(-1))).sum()
        found.extend(Teacher(network, top).divergence(0, own) / exact for top in (10**6, 100, 1))

    probe(check, llama, bits=2)
    assert found[0] == pytest.approx(1, rel=1e-3) and found == sorted(found, reverse=True)


def test_a_pass_that_does_harm_is_dropped(llama, run):
    heard = Recorder()
    tuned = run(llama, bits=8, steps="distill:lr=0.3", listeners=[heard], **DATA | {"nsamples": 4})
    assert any("Pass 1 did not help" in notice for notice in heard.notices)
    assert not any("Pass 2" in notice for notice in heard.notices)
    plain = run(llama, bits=8)
    assert files(tuned.output)["model.safetensors"] == files(plain.output)["model.safetensors"]


def test_the_algorithm_never_sees_the_rows_that_are_kept_aside(llama, run):
    tuned = run(llama, algo="gptq", steps="distill:passes=1", **DATA)
    plain = run(llama, algo="gptq", **DATA | {"nsamples": 21})
    name = "model.layers.1.mlp.down_proj.qweight"
    assert tensors(tuned.output)[name].equal(tensors(plain.output)[name])


def test_a_killed_run_goes_on_after_its_last_pass(llama, run, tmp_path, monkeypatch):
    options, walks = {"bits": 2, "steps": "distill:batch=3", **DATA}, []
    backward = _WholeModel.backward
    monkeypatch.setattr(_WholeModel, "backward", lambda *a: walks.append(1) or backward(*a))

    class Killer:
        @hookimpl
        def bitlathe_notice(self, message):
            if message.startswith("Pass 1 lowered"):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path / "out", listeners=[Killer()], **options)
    assert len(walks) == 7
    resumed = run(llama, tmp_path / "out", **options)
    assert len(walks) == 14
    assert files(resumed.output) == files(run(llama, **options).output)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nsamples": 1}, "--nsamples must be 2"),
        ({"dataset": tiny.token_rows(1)}, "the data fills only one"),
        ({"kv_cache": "fp8", "scheme": "UNQUANTIZED"}, "this plan has none"),
    ],
)
def test_what_it_cannot_tune_is_refused(options, words, llama, run):
    with pytest.raises(BitlatheError, match=words):
        run(llama, steps="distill", **DATA | options)
