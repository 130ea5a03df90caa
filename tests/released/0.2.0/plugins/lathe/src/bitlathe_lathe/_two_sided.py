"""Let rows make up for each other's errors, as GPTQ lets columns.

To second order, errors E = W - Q raise the whole model's loss by trace(G E H E^T), where H is the
Hessian of the layer's inputs and G that of its outputs. With G = L L^T, the rows are rounded in a
few turns, from the last to the first. Each turn is plain GPTQ on the target

    W_turn + L_turn,turn^-T L_done,turn^T E_done

See docs/algorithms.md for credit.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from bitlathe.contracts import Block, Grid, Layer, QuantizedWeight
from bitlathe_gptq import solver

# The rows of one turn cannot make up for each other, so about an eighth of the gain is lost.
_TURNS = 8
# As a share of the diagonal. G comes from few tokens, and less damping overfits them.
_DAMPING = 1.0


def has_output_hessians(block: Block, groups: list[solver.Group]) -> bool:
    names = (layer.name for group in groups for layer in group)
    return all(name in block.output_hessians for name in names)


def solve_two_sided(
    block: Block, groups: list[solver.Group], targets: Tensor, factor: solver.Factor
) -> dict[str, QuantizedWeight]:
    """As `solver.solve`. `targets` are used up."""
    layers = [layer for group in groups for layer in group]
    # A scale that rows share must be fixed before any of them is rounded.
    shares_scales = any(block.limits.type_of(layer.scheme).spans_rows for layer in layers)
    grids = solver.choose_grids(block, groups, targets, factor) if shares_scales else {}
    parts = targets.flatten(0, 1).split([len(layer.weight) for layer in layers])
    turns = min(_TURNS, *map(len, parts))
    states = {
        layer.name: _Rows(layer, part, block.output_hessians[layer.name], turns)
        for layer, part in zip(layers, parts, strict=True)
    }
    for _ in range(turns):
        shifted = [tuple(states[layer.name].next_turn() for layer in group) for group in groups]
        own = {name: grid.map(itemgetter(states[name].turn)) for name, grid in grids.items()}
        results = solver.solve(block, shifted, solver.stack_weights(shifted), factor, grids=own)
        for name, result in results.items():
            states[name].finish_turn(result)
    return {name: state.result() for name, state in states.items()}


class _Band:
    """Rows whose outputs are weighed together, in the order of their factor."""

    def __init__(self, hessian: Tensor, weight: Tensor, first_row: int) -> None:
        diagonal = hessian.diagonal()
        # The rows whose errors cost most go first, so that the most others can make up for them.
        order = (diagonal * weight.square().mean(1)).argsort(stable=True)
        diagonal = diagonal[order]
        # An output that the loss never saw is coupled to no other, and is simply rounded.
        damping = _DAMPING * (diagonal.sqrt() * diagonal.mean().sqrt()) + (diagonal == 0)
        self.lower = torch.linalg.cholesky(hessian[order][:, order] + damping.diag())
        self.rows = first_row + order

    def shift(self, start: int, stop: int, errors: Tensor) -> Tensor:
        """What the rows after `stop`, which are done, ask of those from `start` to `stop`."""
        pull = self.lower[stop:, start:stop].T @ errors[self.rows[stop:]]
        return torch.linalg.solve_triangular(self.lower[start:stop, start:stop].T, pull, upper=True)


class _Rows:
    """One layer, as its rows are rounded in turns."""

    def __init__(
        self, layer: Layer, target: Tensor, hessians: Sequence[Tensor], turns: int
    ) -> None:
        self._layer, self._turns = layer, turns
        self._errors = target
        """Holds the target at first, and target - quantized for the rows that are done."""
        self._bands: list[_Band] = []
        first_row = 0
        for hessian in hessians:
            weight = target[first_row : first_row + len(hessian)]
            self._bands.append(_Band(hessian.to(target.device), weight, first_row))
            first_row += len(hessian)
        self._done: list[tuple[Tensor, QuantizedWeight]] = []

    def next_turn(self) -> Layer:
        """The layer with only this turn's rows, and their targets as its weight."""
        left, rows, shifts = self._turns - len(self._done), [], []
        for band in self._bands:
            start, stop = (len(band.rows) * share // self._turns for share in (left - 1, left))
            rows.append(band.rows[start:stop])
            shifts.append(band.shift(start, stop, self._errors))
        self.turn = torch.cat(rows)
        return replace(self._layer, weight=self._errors[self.turn] + torch.cat(shifts))

    def finish_turn(self, result: QuantizedWeight) -> None:
        self._errors[self.turn] -= result.dequantize()
        self._done.append((self.turn, result))

    def result(self) -> QuantizedWeight:
        places = torch.cat([rows for rows, _ in self._done]).argsort()
        codes = torch.cat([part.codes for _, part in self._done])[places]
        grid = Grid.cat([part.grid for _, part in self._done]).map(itemgetter(places))
        return QuantizedWeight(codes, grid, self._layer.scheme)
