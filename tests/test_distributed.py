"""Two CPU processes over gloo, on the loopback address, with an odd number of samples."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from outputs import Recorder, divergence, tensors

import bitlathe

BIN, WORKER = Path(sys.executable).parent, Path(__file__).with_name("distributed_worker.py")
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}
COMMON = {"nsamples": 7, "seqlen": 48, "batch_size": 2, "device": "cpu", "report_samples": 0}
OPTIONS = {
    "gptq": {"algo": "gptq"},
    "lathe": {"algo": "lathe", "lm_head": True},
    "two-sided": {"algo": "lathe", "two_sided": True},
    "autoround": {"algo": "autoround", "iters": 20, "amp": False},
    "budget": {"algo": "gptq", "target_bits": 4.5},
    "stranger": {"algo": "keeps_best"},
    "steps": {"algo": "gptq", "steps": ["rotate", "smoothquant", "awq:grid=3", "distill:batch=3"]},
    "shared scales": {"algo": "gptq", "scheme": "NVFP4", "kv_cache": "fp8_per_head"},
}
FAMILIES = ["llama", "qwen3_moe"]
# It knows nothing of processes, and its control flow depends on the loss.
STRANGER = """
from bitlathe.contracts import QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe.manifest import AlgorithmManifest

class KeepsBest:
    def __init__(self, options): ...

    @hookimpl
    def bitlathe_quantize_block(self, block):
        best = None
        for shrink in (1.3, 1.2, 1.1, 1, 0.9, 0.8, 0.7, 0.6):
            tried = {
                name: QuantizedWeight.nearest(
                    layer.weight, block.observe(shrink * layer.weight, layer.scheme), layer.scheme
                )
                for name, layer in block.layers.items()
            }
            weights = {name: result.dequantize() for name, result in tried.items()}
            loss = sum(
                (block.forward(n, weights) - block.reference_output(n)).square().sum()
                for n in range(block.batch_count)
            )
            if best and loss > best[0]:
                break
            best = loss, tried
        return best[1]

MANIFEST = AlgorithmManifest(
    api_version=1, summary="", implementation=__name__ + ":KeepsBest", calibration="reference"
)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(*words, path=""):
    env = os.environ | LOOPBACK | {"PYTHONPATH": f"{path}{os.pathsep}{os.getenv('PYTHONPATH', '')}"}
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=300)


def torchrun(*words, path=""):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return launch(BIN / "torchrun", "--nproc-per-node", "2", *address, *words, path=path)


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "rows.jsonl"
    data.write_text("\n".join(map(json.dumps, tiny.token_rows().tolist())))
    return COMMON | {"dataset": str(data), "blend": 0}


@pytest.fixture(scope="module")
def shared_runs(saved, common, outside_path, tmp_path_factory):
    """Starting processes takes longer than these runs, so one launch does them all."""
    folder = tmp_path_factory.mktemp("distributed")
    (info := folder / "keeps_best-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: keeps_best\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[bitlathe.algorithms]\nkeeps_best = keeps_best:MANIFEST"
    )
    (folder / "keeps_best.py").write_text(STRANGER)
    jobs = [
        {"model": str(saved(family)), "output": str(folder / family / name), **common, **options}
        for family in FAMILIES
        for name, options in OPTIONS.items()
    ]
    done = torchrun(WORKER, json.dumps(jobs), path=os.pathsep.join([str(folder), *outside_path]))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote and verified") == len(jobs)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.usefixtures("outsiders")
def test_quality_matches_one_process(name, family, shared_runs, saved, common, run, monkeypatch):
    monkeypatch.syspath_prepend(shared_runs)
    alone, output = run(saved(family), **common, **OPTIONS[name]), shared_runs / family / name
    rows = tiny.token_rows(8, 48, seed=5)
    shared = bitlathe.evaluate(output, dataset=rows, seqlen=48, device="cpu").kl_divergence
    assert shared == pytest.approx(divergence(alone), rel=0.3 if name == "budget" else 0.1)
    counts = json.loads((output / "bitlathe.json").read_text())["report"]["tokens_per_expert"]
    assert sum(counts.values()) == sum(alone.tokens_per_expert.values())
    if name == "shared scales":
        for ending in ("k_proj.weight_global_scale", "o_proj.input_global_scale", "k_scale"):
            key = f"model.layers.0.self_attn.{ending}"
            assert tensors(output)[key].allclose(tensors(alone.output)[key], rtol=1e-4)
    if name == "steps":
        key = "model.layers.0.input_layernorm.weight"
        assert tensors(output)[key].allclose(tensors(alone.output)[key], rtol=1e-3)
    if name in ("gptq", "lathe", "stranger"):
        # Only the order of the sums differs, so the first layers' codes hardly can.
        key = "model.layers.0.self_attn.o_proj.qweight"
        assert (tensors(output)[key] == tensors(alone.output)[key]).float().mean() > 0.95


def test_a_dead_process_ends_the_job_and_any_number_resumes(saved, common, run, tmp_path):
    model, output, options = (
        saved(num_hidden_layers=4),
        tmp_path / "out",
        common | {"algo": "lathe"},
    )
    with pytest.raises(KeyboardInterrupt):
        run(model, output, listeners=[Recorder(1)], **options)

    # With no launcher to end it, the survivor must notice by itself.
    job = {"model": str(model), "output": str(output), "die_in": "model.layers.2", **options}
    env = (
        os.environ
        | LOOPBACK
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    )
    first, second = (
        subprocess.Popen(
            [sys.executable, WORKER, json.dumps([job])],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    assert "ProcessError: Another process" in first.communicate(timeout=120)[1]
    second.communicate()

    heard = Recorder()
    resumed = run(model, output, listeners=[heard], **options)
    assert heard.resumed == [True, True, False, False]
    assert divergence(resumed) == pytest.approx(divergence(run(model, **options)), rel=0.1)


@pytest.mark.long
def test_the_command_under_accelerate_launch(llama, tmp_path):
    launcher = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    flags = ["--nsamples", "3", "--seqlen", "32", "--device", "cpu", "--json"]
    done = launch(*launcher, "-m", "bitlathe", "quantize", llama, "-o", tmp_path / "out", *flags)
    assert done.returncode == 0, done.stderr
    assert any("2 processes" in note for note in json.loads(done.stdout)["plan"]["notes"])
