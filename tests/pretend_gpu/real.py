"""A real CUDA card, with the part of the pretended one's controls that it can have."""

import pytest
import torch


class Card:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def reset(self, capacity=None, has_bfloat16=True):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(capacity / total if capacity else 1.0)
        if not has_bfloat16:
            self._monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))

    @property
    def live(self):
        return torch.cuda.memory_allocated()

    @property
    def peak(self):
        return torch.cuda.max_memory_allocated()

    @property
    def counts(self):
        pytest.skip("only the pretended card counts launches and transfers")
