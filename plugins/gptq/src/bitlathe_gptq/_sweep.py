"""The loop over one run of columns: compiled for CPUs, Triton for CUDA, torch elsewhere."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.contracts import Block

Floats = NDArray[np.float32]
_ROWS_PER_TASK = 64


@dataclass(frozen=True)
class Sweep:
    """Matrices are [batch, columns, rows], so that one column of all rows is contiguous."""

    errors: Tensor
    """Holds the target at first, and target - quantized for the columns that are done."""
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor
    max_code: int


Kernel = Callable[[Sweep, Tensor, Tensor, int], None]
"""Takes the run's values [batch, run, rows], its shares [batch, run, run] and its first column."""


def sweep_in_torch(sweep: Sweep, values: Tensor, shares: Tensor, start: int) -> None:
    items = torch.arange(len(values), device=values.device)
    for local in reversed(range(values.shape[1])):
        column = start + local
        group = sweep.groups[:, column]
        scale, zero = sweep.scales[items, group], sweep.zeros[items, group]
        code = ((values[:, local] / scale).round() + zero).clamp(0, sweep.max_code)
        sweep.codes[:, column] = code
        sweep.errors[:, column] -= (code - zero) * scale
        values[:, :local] += shares[:, local, :local, None] * sweep.errors[:, column, None]


def sweep_compiled(sweep: Sweep, values: Tensor, shares: Tensor, start: int) -> None:
    tensors = values, shares, sweep.errors, sweep.codes, sweep.scales, sweep.zeros, sweep.groups
    _column_loop(*(tensor.numpy() for tensor in tensors), start, np.float32(sweep.max_code))


@numba.njit(parallel=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy", cache=True)
def _column_loop(
    values: Floats,
    shares: Floats,
    errors: Floats,
    codes: NDArray[np.uint8],
    scales: Floats,
    zeros: Floats,
    groups: NDArray[np.int64],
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
            code = codes[item, column, first:]
            for row in range(count):
                value[row] += moved[row]
                rounded = np.rint(value[row] / scale[row]) + zero[row]
                rounded = min(max(rounded, np.float32(0)), max_code)
                code[row] = np.uint8(rounded)
                error[row] -= (rounded - zero[row]) * scale[row]
                done[local, row] = error[row]


def choose_kernel(block: Block) -> Kernel:
    if block.device.type == "cpu":
        return sweep_compiled
    return checked_triton_kernel(block.device) if block.device.type == "cuda" else sweep_in_torch


@cache
def checked_triton_kernel(device: torch.device) -> Kernel:
    """The Triton kernel if it works on this device and agrees with torch, or else torch's."""
    try:
        from bitlathe_gptq._triton import sweep_in_triton

        problem, values, shares = random_problem(device)
        codes = []
        for kernel in (sweep_in_triton, sweep_in_torch):
            own = replace(problem, errors=problem.errors.clone(), codes=problem.codes.clone())
            kernel(own, values.clone(), shares, 0)
            codes.append(own.codes)
        if (codes[0] != codes[1]).float().mean() > 0.002:
            raise ArithmeticError("its codes differ from torch's")
    except Exception as error:
        message = f"The Triton column sweep is not usable ({error}), so the slower torch one runs."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return sweep_in_torch
    return sweep_in_triton


def random_problem(device: torch.device) -> tuple[Sweep, Tensor, Tensor]:
    """Sizes that fill no tile, so that the kernels' edges are exercised."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    targets = normal(2, 24, 70)
    sweep = Sweep(
        errors=targets,
        codes=torch.zeros_like(targets, dtype=torch.uint8),
        scales=0.3 * normal(2, 3, 70).sign(),
        zeros=(8 + normal(2, 3, 70)).round(),
        groups=normal(2, 24).argsort(1) % 3,
        max_code=15,
    )
    return sweep, targets.clone(), 0.2 * normal(2, 24, 24)
