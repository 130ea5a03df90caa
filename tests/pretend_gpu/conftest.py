"""These tests need a process of their own, in which test_gpu.py runs them."""

import gc
import sys

import pytest

collect_ignore_glob = [] if "pretend" in sys.modules else ["*"]


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """Each test begins with a collection, which need not search the imported modules."""
    gc.freeze()


@pytest.fixture(autouse=True)
def card(monkeypatch):
    import pretend

    kernels = "bitlathe_gptq._kernels.checked_triton_kernel"
    monkeypatch.setattr(kernels, lambda device: pretend.sweep_as_triton)
    gc.collect()
    pretend.card.reset()
    return pretend.card
