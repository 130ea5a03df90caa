"""The column loop for CPUs, compiled by numba."""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.contracts import is_forked
from bitlathe_gptq._sweep import Sweep

Floats = NDArray[np.float32]
_ROWS_PER_TASK = 64
_OPTIONS = {"fastmath": {"contract", "nnan", "nsz"}, "error_model": "numpy"}


def sweep_compiled(sweep: Sweep, values: Tensor, shares: Tensor, start: int) -> None:
    arrays = (tensor.numpy() for tensor in (values, shares, *sweep.tensors()))
    loop = _serial_loop if is_forked() else _parallel_loop
    loop(*arrays, start, np.float32(sweep.max_code))


def _column_loop(
    values: Floats,
    shares: Floats,
    errors: Floats,
    codes: NDArray[np.uint8],
    scales: Floats,
    zeros: Floats,
    offsets: Floats,
    groups: NDArray[np.int64],
    levels: Floats,
    thresholds: Floats,
    start: int,
    max_code: np.float32,
) -> None:
    items, run, rows = values.shape
    tasks = (rows + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK
    for task in numba.prange(items * tasks):
        item, first = np.int64(task) // tasks, np.int64(task) % tasks * _ROWS_PER_TASK
        count = min(_ROWS_PER_TASK, int(rows - first))
        # Loops of a fixed length over private arrays are what the compiler vectorises best.
        done = np.zeros((run, _ROWS_PER_TASK), np.float32)
        moved = np.empty(_ROWS_PER_TASK, np.float32)
        chosen = np.empty(_ROWS_PER_TASK, np.float32)
        for local in range(run - 1, -1, -1):
            for row in range(_ROWS_PER_TASK):
                moved[row] = 0
            for earlier in range(local + 1, run):
                share = shares[item, earlier, local]
                for row in range(_ROWS_PER_TASK):
                    moved[row] += share * done[earlier, row]
            column = start + local
            group = groups[item, column]
            value, error = values[item, local, first:], errors[item, column, first:]
            scale, zero = scales[item, group, first:], zeros[item, group, first:]
            offset, code = offsets[item, group, first:], codes[item, column, first:]
            for row in range(count):
                value[row] += moved[row]
                moved[row] = (value[row] - offset[row]) / scale[row]  # now in steps of the scale
            if len(levels):
                for row in range(count):
                    code[row] = _search(thresholds, moved[row])
                    chosen[row] = levels[code[row]]
            else:
                for row in range(count):
                    rounded = min(max(np.rint(moved[row]) + zero[row], np.float32(0)), max_code)
                    code[row] = np.uint8(rounded)
                    chosen[row] = rounded - zero[row]
            for row in range(count):
                error[row] = (error[row] - offset[row]) - chosen[row] * scale[row]
                done[local, row] = error[row]


@numba.njit(cache=True)
def _search(thresholds: Floats, value: float) -> int:
    """How many thresholds lie below `value`."""
    below, stride = 0, len(thresholds) // 2
    while stride:
        below += stride * (value > thresholds[below + stride - 1])
        stride //= 2
    return below


_parallel_loop = numba.njit(_column_loop, parallel=True, cache=True, **_OPTIONS)
_serial_loop = numba.njit(_column_loop, **_OPTIONS)
