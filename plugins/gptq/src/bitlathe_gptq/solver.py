"""The GPTQ solver, for algorithms that build on it."""

from bitlathe_gptq._batches import Group, batches, estimate_memory, parts, stack_weights
from bitlathe_gptq._hessian import Factor, Hessian, factorize
from bitlathe_gptq._solve import choose_grids, solve

__all__ = [
    "Factor",
    "Group",
    "Hessian",
    "batches",
    "choose_grids",
    "estimate_memory",
    "factorize",
    "parts",
    "solve",
    "stack_weights",
]
