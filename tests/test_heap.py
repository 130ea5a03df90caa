import subprocess
import sys

import pytest

SCRIPT = """
import psutil
from bitlathe._support.heap import Heap

def resident():
    return psutil.Process().memory_info().rss

heap = Heap()
pieces = [bytearray(b"x" * 50_000) for _ in range(4000)]
del pieces[:-1]  # the last one pins the top of the heap
before = resident()
heap.release_if_grown()
print(before - resident())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it is glibc that keeps freed memory")
def test_freed_memory_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", SCRIPT])) > 150e6
