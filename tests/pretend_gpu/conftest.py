"""These tests run on a real card if there is one.

The pretended card needs a process of its own, in which test_gpu.py runs them.
"""

import gc
import sys

import pytest
import torch

IS_PRETENDED = "pretend" in sys.modules
if not IS_PRETENDED:
    # Shrunken shapes say nothing on a card whose allocator works in megabytes.
    collect_ignore_glob = ["test_large_shapes.py"] if torch.cuda.is_available() else ["*"]


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """Each test begins with a collection, which need not search the imported modules."""
    gc.freeze()


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if IS_PRETENDED:
        import pretend

        kernels = "bitlathe_gptq._kernels.checked_triton_kernel"
        monkeypatch.setattr(kernels, lambda device: pretend.sweep_as_triton)
        card = pretend.card
    else:
        import real

        card = real.Card(monkeypatch)
    gc.collect()
    card.reset()
    yield card
    card.reset()
