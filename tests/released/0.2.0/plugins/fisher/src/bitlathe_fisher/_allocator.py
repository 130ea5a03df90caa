"""To second order, independent rounding errors e raise the KL divergence by

    sum over weights of F_ij * e_ij^2 / 2

where F is the diagonal of the Fisher information: the squared gradient, summed over sequences.
On a grid of step s, the mean of e^2 is s^2 / 12.

A calibrated algorithm makes up for part of each error in other columns. What GPTQ leaves of column
j's is L_jj^2 / H_jj, with H = L L^T. That is tiny in just the layers whose inputs are huge.

Rounding an input by a share r of its size acts like an error of r * w in each weight that reads it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, Choice, GridLimits, QuantizedWeight, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_fisher._knapsack import cheapest
from bitlathe_gptq import solver

_DAMPING = 0.01
# The mean of r^2 is about 0.01 at 4 bits. Wider types spend their bits on range as well, so it
# only halves with each.
_INPUT_NOISE_AT_4_BITS = 0.01


@dataclass(eq=False)
class Fisher:
    options: Options

    @hookimpl
    def bitlathe_measure_block(
        self,
        block: Block,
        schemes: Mapping[str, Sequence[Scheme]],
        gradients: Callable[[int], dict[str, Tensor]],
        calibrated: bool,
    ) -> dict[str, dict[Scheme, float]]:
        fisher = {name: torch.zeros_like(block.layers[name].weight) for name in schemes}
        for batch in range(block.batch_count):
            for name, gradient in gradients(batch).items():
                fisher[name].addcmul_(gradient, gradient)
        by_inputs = {
            name: float((fisher[name] * block.layers[name].weight.square()).sum() / 2)
            for name, offered in schemes.items()
            if any(scheme.inputs for scheme in offered)
        }
        if calibrated:
            for name, shares in _uncompensated_shares(block):
                if name in fisher:
                    fisher[name] *= shares
        losses = {
            name: _losses(block.layers[name].weight, fisher.pop(name), offered, block.limits)
            for name, offered in schemes.items()
        }
        for name, own in losses.items():
            for scheme in own:
                if scheme.inputs:
                    noise = _INPUT_NOISE_AT_4_BITS / 2 ** (scheme.inputs.bits - 4)
                    own[scheme] += noise * by_inputs[name]
        return losses

    @hookimpl
    def bitlathe_allocate(
        self, choices: Sequence[Choice], losses: Mapping[str, Mapping[Scheme, float]], budget: int
    ) -> list[Scheme]:
        menus = [
            [
                (size, sum(losses[name][scheme] for name in c.layers))
                for scheme, size in c.sizes.items()
            ]
            for c in choices
        ]
        picks = cheapest(menus, budget)
        return [list(choice.sizes)[pick] for choice, pick in zip(choices, picks, strict=True)]


def _uncompensated_shares(block: Block) -> Iterator[tuple[str, Tensor]]:
    for stage in block.stages():
        for groups in solver.batches(stage):
            hessians = {group: solver.Hessian(group) for group in groups}
            stage.feed(hessians)
            factor = solver.factorize(block, hessians, _DAMPING, reorder=True)
            shares = (factor.lower.diagonal(dim1=1, dim2=2) / factor.lower.norm(dim=2)).square()
            for group, own in zip(groups, factor.restore(shares[:, :, None]), strict=True):
                yield from ((layer.name, own) for layer in group)
            del factor


def _losses(
    weight: Tensor, fisher: Tensor, schemes: Sequence[Scheme], limits: GridLimits
) -> dict[Scheme, float]:
    losses, by_size = {}, {}
    for scheme in schemes:
        if scheme.group_size not in by_size:
            groups = scheme.grouped(weight)
            by_size[scheme.group_size] = *groups.aminmax(dim=-1), scheme.grouped(fisher).sum(-1)
        low, high, importance = by_size[scheme.group_size]
        grid = limits.cover(low, high, scheme)
        if grid.levels is not None:  # a table's steps differ, so its errors are measured
            errors = QuantizedWeight.nearest(weight, grid, scheme).dequantize().sub_(weight)
            losses[scheme] = float((fisher * errors.square_()).sum() / 2)
            continue
        losses[scheme] = float((importance * grid.scales.square()).sum() / 24)
    return losses
