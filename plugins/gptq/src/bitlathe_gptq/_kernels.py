"""Choose the column loop for a device: compiled for CPUs, Triton for CUDA, torch elsewhere."""

import warnings
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bitlathe.contracts import Grid, Scheme
from bitlathe_gptq._compiled import sweep_compiled
from bitlathe_gptq._sweep import Kernel, Sweep, sweep_in_torch


def choose_kernel(device: torch.device) -> Kernel:
    if device.type == "cpu":
        return sweep_compiled
    return checked_triton_kernel(device) if device.type == "cuda" else sweep_in_torch


@cache
def checked_triton_kernel(device: torch.device) -> Kernel:
    """The Triton kernel if it works on this device and agrees with torch, or else torch's."""
    try:
        from bitlathe_gptq._triton import sweep_in_triton

        for with_table in (False, True):
            problem, values, shares = random_problem(device, with_table)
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


def random_problem(device: torch.device, with_table: bool = False) -> tuple[Sweep, Tensor, Tensor]:
    """Sizes that fill no tile, so that the kernels' edges are exercised."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def grid() -> Grid:
        scales = 0.3 * normal(70, 3).sign()
        if not with_table:
            return Grid(scales, (8 + normal(70, 3)).round().byte())
        levels = torch.linspace(-2, 2.2, 13, device=device) ** 3
        return Grid(scales, torch.zeros_like(scales).byte(), 0.1 * normal(70, 3), levels=levels)

    targets, groups = normal(2, 24, 70), normal(2, 24).argsort(1) % 3
    sweep = Sweep.start(targets, [grid(), grid()], groups, Scheme(4, 8))
    return sweep, targets.clone(), 0.2 * normal(2, 24, 24)
