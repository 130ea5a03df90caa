"""The GPU path: what can be checked without one, and what needs one."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from outputs import divergence, files
from readers import ROOT

import bitlathe
from bitlathe._engine import runner, stream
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


def test_mps_has_a_budget_and_small_defaults(llama, monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 10**9)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10**9)
    monkeypatch.setattr("bitlathe._jobs.quantize.choose_device", torch.device)
    plan = bitlathe.plan(llama, device="mps")
    assert (plan.recipe.nsamples, plan.recipe.seqlen, plan.recipe.batch_size) == (32, 512, 1)
    assert 0 < plan.peak_device_memory < 11 * 10**9
    assert not any("likely to need more" in note for note in plan.notes)
