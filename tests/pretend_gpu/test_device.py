"""Every algorithm, step and scheme on the pretended card."""

import sys
import threading

import pytest
import tiny
import torch
from outputs import Recorder, divergence, edit_tensors

import bitlathe
from bitlathe._checkpoint.blocks import StoredBlocks
from bitlathe._engine import network
from bitlathe._engine.stream import Stream
from bitlathe._plugins.discovery import Catalog
from bitlathe_compressed_tensors._types import PRESETS
from bitlathe_gguf._types import BLOCK_TYPES
from bitlathe_gptq import _kernels
from bitlathe_gptq._sweep import sweep_in_torch

DATA = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48, "batch_size": 4}
ALGORITHMS = [plugin.name for plugin in Catalog().working("algorithm")]
STEPS = [plugin.name for plugin in Catalog().working("step")]
REAL_CHOICE = _kernels.checked_triton_kernel.__wrapped__


@pytest.fixture
def matches_the_cpu(run):
    def check(source, **options):
        options |= {"iters": 4} if options.get("algo") == "autoround" else {}
        options |= {} if options.get("algo") == "rtn" else DATA
        on_card, on_cpu = (run(source, device=d, force=True, **options) for d in ("cuda", "cpu"))
        assert on_card.plan.device.type == "cuda"
        assert divergence(on_card) == pytest.approx(divergence(on_cpu), rel=0.35)

    return check


def test_it_refuses_what_cuda_refuses():
    ones = torch.ones(4, 4, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(4)
    with pytest.raises(TypeError):
        ones.numpy()


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.long)])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_algorithm(algo, family, saved, matches_the_cpu):
    matches_the_cpu(saved(family), algo=algo)


@pytest.mark.parametrize("step", STEPS)
def test_each_step(step, llama, matches_the_cpu):
    matches_the_cpu(llama, algo="gptq", steps=step)


@pytest.mark.long
@pytest.mark.parametrize("scheme", [*PRESETS, *BLOCK_TYPES])
def test_each_scheme(scheme, saved, matches_the_cpu):
    matches_the_cpu(saved(**tiny.WIDE, num_hidden_layers=1), algo="lathe", scheme=scheme)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "mlx", "target_bits": 5},
        {"scheme": "NVFP4", "kv_cache": "fp8"},
        {"two_sided": True},
    ],
    ids=["tables and a budget", "activations", "output Hessians"],
)
def test_the_other_walks(options, llama, matches_the_cpu):
    matches_the_cpu(llama, algo="lathe", **options)


@pytest.mark.parametrize("algo", ["lathe", "autoround"])
def test_a_card_without_bfloat16_takes_huge_inputs(algo, card, own_llama, matches_the_cpu):
    def enlarge(stored):
        stored["model.layers.0.post_attention_layernorm.weight"] *= 1e5  # past float16
        stored["model.layers.0.mlp.gate_proj.weight"] /= 30
        stored["model.layers.0.mlp.up_proj.weight"] /= 30

    edit_tensors(own_llama, enlarge)
    card.reset(has_bfloat16=False)
    matches_the_cpu(own_llama, algo=algo, format="compressed_tensors")


def test_a_machine_without_triton(llama, matches_the_cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitlathe_gptq._triton", None)
    monkeypatch.setattr(_kernels, "checked_triton_kernel", REAL_CHOICE)
    with pytest.warns(RuntimeWarning, match="the slower torch one runs"):
        matches_the_cpu(llama, algo="gptq")


def test_weights_travel_in_their_stored_type_without_a_wait(card, run, tmp_path):
    model = tiny.build().bfloat16()
    run(tiny.save(model, tmp_path / "source"), device="cuda")
    blocks = sum(parameter.nbytes for parameter in model.model.layers.parameters())
    assert blocks <= card.counts["bytes to device"] < 1.01 * blocks


def test_a_block_is_written_beside_the_next_ones_work(llama, run, monkeypatch):
    second_has_begun, write = threading.Event(), StoredBlocks.write

    def late(self, result):
        assert second_has_begun.wait(60), "the next block waits for this one to be written"
        write(self, result)

    class Spy:
        @bitlathe.hooks.hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self, block):
            if block.name.endswith(".1"):
                second_has_begun.set()

    monkeypatch.setattr(StoredBlocks, "write", late)
    run(llama, device="cuda", listeners=[Spy(), heard := Recorder()])
    assert heard.resumed == [False, False]


def test_the_writing_thread_gets_nothing_from_the_card(saved, run, monkeypatch):
    results, write = [], StoredBlocks.write
    monkeypatch.setattr(StoredBlocks, "write", lambda *a: results.append(a[1]) or write(*a))
    run(saved("qwen3_moe"), algo="gptq", steps="smoothquant", scheme="FP8", device="cuda")
    for own in results:
        codes, scales = [w.codes for w in own.weights.values()], [s for _, s in own.rescalings]
        tensors = [*codes, *scales, *own.floats.values(), *own.ranges.values()]
        assert own.floats and own.ranges and not any(tensor.is_cuda for tensor in tensors)


def test_a_failed_start_leaves_nothing_on_the_card(card, saved, run, monkeypatch):
    class Meter:
        @bitlathe.hooks.hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self):
            live.append(card.live)

    def fail_once(stream):
        monkeypatch.setattr(Stream, "start", start)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    source, start = saved(vocab_size=32_000), Stream.start
    monkeypatch.setattr(Stream, "start", fail_once)
    before, live = card.live, []
    run(source, algo="gptq", device="cuda", listeners=[Meter()], **DATA)
    assert max(live) - before < 32_000 * 64 * 4


def test_it_shrinks_the_batch_when_memory_runs_out(card, llama, run):
    data = {"dataset": tiny.token_rows(32, 64), "nsamples": 32, "seqlen": 64, "batch_size": 32}
    whole = run(llama, algo="lathe", device="cuda", **data)
    card.reset(capacity=card.peak / 2)
    shrunk = run(llama, algo="lathe", device="cuda", listeners=[heard := Recorder()], **data)
    assert any("ran out of memory. Going on in batches of" in notice for notice in heard.notices)
    assert divergence(shrunk) == pytest.approx(divergence(whole), rel=0.25)

    card.reset(capacity=card.live + 1e5)
    with pytest.raises(bitlathe.errors.OutOfMemoryError):
        run(llama, algo="lathe", device="cuda", **data)


@pytest.mark.parametrize(
    "options",
    [{"target_bits": 5}, {"two_sided": True}, {"steps": "distill:passes=1"}],
    ids=["a budget", "output Hessians", "tuning"],
)
@pytest.mark.parametrize("words", ["CUDA out of memory.", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_backward_walk_shortens_its_sequences_when_memory_runs_out(
    options, words, llama, run, monkeypatch
):
    def fails_when_long(visit, index, *rest):
        if visit.streams[0].length(index) > 32:
            raise RuntimeError(words)
        return through_head(visit, index, *rest)

    through_head = network._through_head
    monkeypatch.setattr(network, "_through_head", fails_when_long)
    data = {"dataset": tiny.token_rows(4, 64), "nsamples": 4, "seqlen": 64}
    run(llama, algo="lathe", device="cuda", listeners=[heard := Recorder()], **data, **options)
    assert "cuda ran out of memory. Going on with 32 tokens of each sequence." in heard.notices


def test_a_score_is_the_cpus(llama, run):
    output, rows = run(llama, bits=8).output, tiny.token_rows()
    on_card, on_cpu = (bitlathe.evaluate(output, dataset=rows, device=d) for d in ("cuda", "cpu"))
    assert on_card.kl_divergence == pytest.approx(on_cpu.kl_divergence, rel=0.02)


def test_rocm_is_asked_for_no_wide_sums(llama, matches_the_cpu, monkeypatch):
    def as_on_rocm(multiply):
        def call(left, right, **options):
            assert "out_dtype" not in options
            return multiply(left, right, **options)

        return call

    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch, "mm", as_on_rocm(torch.mm))
    monkeypatch.setattr(torch, "bmm", as_on_rocm(torch.bmm))
    monkeypatch.setattr(_kernels, "checked_triton_kernel", lambda device: sweep_in_torch)
    matches_the_cpu(llama, algo="lathe")
