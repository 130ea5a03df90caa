"""The GPU path: what can be checked without one, and what needs one."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from outputs import divergence, files
from readers import ROOT

import bitlathe
from bitlathe._engine import runner, stream
from bitlathe._plan.memory import default_memory
from bitlathe._support import cgroups
from bitlathe_autoround import _kernel
from bitlathe_gptq import _compiled, _kernels, _solve, _sweep
from bitlathe_mse import _observer

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CPU = torch.device("cpu")


def assert_same_as_compiled(kernel):
    for with_table, levels in ((False, 16), (True, 13)):
        outcomes = []
        for sweep_run in (kernel, _compiled.sweep_compiled):
            problem, values, shares = _kernels.random_problem(CPU, with_table)
            problem.codes.zero_()
            sweep_run(problem, values[:, 16:].contiguous(), shares[:, :8, :8].contiguous(), 16)
            first = values[:, :13].contiguous()
            sweep_run(problem, first, shares[:, :13, :13].contiguous(), 0)
            outcomes.append((problem.codes, problem.errors))
        assert outcomes[0][0].unique().numel() == levels
        torch.testing.assert_close(*outcomes)


def test_the_torch_sweep_equals_the_compiled_one():
    assert_same_as_compiled(_sweep.sweep_in_torch)


@needs_triton
def test_the_triton_sweep_equals_the_compiled_one_in_the_interpreter():
    # Triton reads the switch as kernels are defined, so this needs a new process.
    script = (
        "import test_gpu as t; from bitlathe_gptq._triton import sweep_in_triton as kernel;"
        "t.assert_same_as_compiled(kernel);"
        "assert t._kernels.checked_triton_kernel(t.CPU) is kernel"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=os.path.dirname(__file__), env=env, check=True
    )


@needs_triton
@pytest.mark.parametrize("halvings", [0, 4])
def test_the_triton_sweep_compiles_for_sm_90(halvings, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from bitlathe_gptq._triton import column_loop

    constants = {"RUN": 128, "PADDED": 128, "TILE": 32, "HALVINGS": halvings}
    signature = dict.fromkeys(column_loop.arg_names, "*fp32")
    signature |= {"codes": "*u8", "groups": "*i64", "max_code": "fp32"}
    signature |= dict.fromkeys(("start", "rows", "columns", "group_count"), "i32")
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(column_loop, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]


@needs_triton
def test_a_wrong_triton_kernel_is_replaced_with_a_warning(monkeypatch):
    def wrong(sweep, *arguments):
        _sweep.sweep_in_torch(replace(sweep, max_code=7), *arguments)

    monkeypatch.setattr("bitlathe_gptq._triton.sweep_in_triton", wrong)
    with pytest.warns(RuntimeWarning, match="differ from torch's"):
        assert _kernels.checked_triton_kernel.__wrapped__(CPU) is _sweep.sweep_in_torch


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_gpus_code_path_on_a_cpu(family, saved, run, monkeypatch):
    """bfloat16 products and the plain torch kernels."""
    options = {"algo": "autoround", "warm_start": True, "iters": 4, "amp": False}
    expected = divergence(run(saved(family), **options))
    with monkeypatch.context() as patch:
        for module in (runner, stream):
            patch.setattr(module, "precision", lambda *_: torch.autocast("cpu", torch.bfloat16))
        patch.setattr(_solve, "choose_kernel", lambda device: _sweep.sweep_in_torch)
        patch.setattr(_observer, "search_compiled", _observer.search_in_torch)
        patch.setattr(_kernel, "descend_compiled", _kernel.descend_in_torch)
        patch.setattr(_kernel, "quantize_compiled", _kernel.quantize_in_torch)
        result = run(saved(family), **options)
    assert divergence(result) == pytest.approx(expected, rel=0.25)


@needs_cuda
def test_triton_passes_its_own_check_on_cuda():
    assert _kernels.checked_triton_kernel(torch.device("cuda")) is not _sweep.sweep_in_torch


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("algo", ["rtn", "gptq", "lathe", "autoround"])
def test_cuda_matches_the_cpus_quality(algo, family, saved, run):
    options = {"algo": algo} if algo == "rtn" else {"algo": algo, "batch_size": 2}
    on_cpu, on_cuda = (run(saved(family), device=d, **options) for d in ("cpu", "cuda"))
    assert divergence(on_cuda) == pytest.approx(divergence(on_cpu), rel=0.25)


@needs_cuda
def test_offloading_changes_no_byte(llama, run):
    kept = run(llama, algo="lathe", device="cuda")
    moved = run(llama, algo="lathe", device="cuda", offload_activations=True)
    assert files(kept.output)["model.safetensors"] == files(moved.output)["model.safetensors"]


@pytest.mark.skipif(
    torch.version.cuda is not None or sys.platform != "linux" or not shutil.which("g++"),
    reason="the pretended card needs Linux, g++ and a torch without CUDA",
)
@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_on_a_pretended_card(marks):
    folder = ROOT / "tests/pretend_gpu"
    script = "import sys, pretend, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    words = [sys.executable, "-c", script, "-q", "--tb=short", "-m", marks, folder]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@needs_cuda
@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "has_bfloat16", "options"),
    [
        ("llama", True, {}),
        ("llama", False, {}),
        ("llama", True, {"algo": "autoround", "iters": 2}),
        ("llama", False, {"algo": "autoround", "iters": 2}),
        ("llama", True, {"two_sided": True, "batch_size": 1}),
        ("gemma2", True, {}),
        ("gpt_oss", True, {}),
    ],
    ids=str,
)
def test_the_plan_knows_a_real_cards_peak(
    family, has_bfloat16, options, run, tmp_path, monkeypatch
):
    if not has_bfloat16:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "vocab_size": 65_536, "head_dim": 64}
    with torch.device("cuda"):
        model = tiny.build(family, **shape, num_attention_heads=32, num_key_value_heads=8)
    source = tiny.save(model.bfloat16().cpu(), tmp_path / "source")
    torch.cuda.reset_peak_memory_stats()
    data = {"dataset": tiny.token_rows(16, 2048), "nsamples": 16, "seqlen": 2048}
    plan = run(source, device="cuda", force=True, **{"algo": "lathe"} | data | options).plan
    peak = torch.cuda.max_memory_allocated()
    print(f"Planned {plan.peak_device_memory / 1e9:.2f} GB, used {peak / 1e9:.2f} GB.")
    assert plan.peak_device_memory == pytest.approx(peak, rel=0.25)


@pytest.fixture
def planned_on(monkeypatch):
    """planned_on(model, device) is the plan for a machine with two cards: a T4, then an H100."""
    monkeypatch.setattr("bitlathe._jobs.quantize.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**12,) * 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(7, 5), (9, 0)][d.index])
    return lambda model, device, **options: bitlathe.plan(model, device=device, **options)


def test_attentions_scores_count_where_no_kernel_fuses_them(saved, planned_on):
    scores = 4 * 8 * 32 * 2048**2  # of one batch in float32

    def peak(family, device, key_heads):
        model = saved(family, num_attention_heads=32, num_key_value_heads=key_heads, head_dim=2)
        return planned_on(model, device, nsamples=8, batch_size=8).peak_device_memory

    assert peak("llama", "cuda:1", 8) < scores < 2 * scores < peak("llama", "cuda:0", 8)
    assert peak("llama", "cuda:0", 32) < scores
    assert peak("gpt_oss", "cuda:1", 8) > 2 * scores


@pytest.mark.parametrize("options", [{"target_bits": 5}, {"two_sided": True}], ids=str)
def test_a_backward_walks_logits_count(options, saved, planned_on):
    model, logits = saved(vocab_size=32_000), 4 * 2048 * 32_000
    small = {"nsamples": 1, "batch_size": 1}
    assert planned_on(model, "cuda:1", **small).peak_device_memory < logits
    assert planned_on(model, "cuda:1", **small, **options).peak_device_memory > 2 * logits


def test_a_mac_has_small_defaults_and_one_budget(llama, planned_on, monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 10**9)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10**9)
    plan = planned_on(llama, "mps")
    assert (plan.recipe.nsamples, plan.recipe.seqlen, plan.recipe.batch_size) == (32, 512, 1)
    assert not any("likely to need more" in note for note in plan.notes)

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 * 10**9))
    plan = planned_on(llama, "mps", nsamples=50_000)
    assert 3 * 10**9 < plan.peak_device_memory < 4 * 10**9
    assert plan.peak_memory < 10**9


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 10**9, "slurm/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": 10**9}),
        ("4:memory:/docker/elsewhere", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_a_jobs_memory_limit_is_found(membership, limits, tmp_path, monkeypatch):
    for name, text in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert cgroups.memory_limit() == 10**9
    assert default_memory() < 10**9 / 2
