import gc
from types import SimpleNamespace

import pytest

import bitlathe
from bitlathe import _heap


def test_memory_is_released_at_first_and_then_only_when_it_piles_up(monkeypatch):
    released, usage = [], SimpleNamespace(rss=0)
    monkeypatch.setattr(_heap.psutil.Process, "memory_info", lambda _: usage)
    monkeypatch.setattr(_heap, "_call", lambda *_: released.append(usage.rss))
    heap = _heap.Heap()
    for usage.rss in (400, 900, 920, 940, 960, 890, 900, 930, 950):
        heap.release_if_grown()
    assert released == [400, 960, 950]


@pytest.mark.parametrize("collecting", [True, False])
def test_the_first_use_leaves_the_garbage_collector_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        assert callable(bitlathe.quantize)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
