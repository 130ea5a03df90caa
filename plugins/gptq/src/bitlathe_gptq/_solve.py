"""GPTQ (Frantar et al., 2022) in the LDLQ form, which gives the same codes from one factor.

With H = L L^T, errors E = W - Q, and columns visited from the last to the first:

    v_j = W_j + sum over k > j of E_k L_kj / L_jj        Q_j = round(v_j)

The loss is the sum of L_jj^2 |v_j - Q_j|^2, so L_jj^2 is a column's importance to the observer.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from bitlathe.contracts import Block, Grid, Layer, QuantizedWeight, Scheme
from bitlathe.manifest import WHOLE_ROW
from bitlathe_gptq._batches import Group
from bitlathe_gptq._hessian import Factor, take_columns
from bitlathe_gptq._kernels import choose_kernel
from bitlathe_gptq._sweep import Sweep


def solve(
    block: Block,
    groups: list[Group],
    targets: Tensor,
    factor: Factor,
    regroup: bool = False,
    block_size: int = 128,
    grids: Mapping[str, Grid] | None = None,
) -> dict[str, QuantizedWeight]:
    """Quantize `targets`, which are laid out as `stack_weights(groups)` is.

    The observer chooses the grids, unless they are given.
    """
    positions_by_scheme = defaultdict(list)
    for position, layer in enumerate(groups[0]):
        positions_by_scheme[layer.scheme].append(position)
    parts = targets.split([len(layer.weight) for layer in groups[0]], 1)
    results: dict[str, QuantizedWeight] = {}
    for positions in positions_by_scheme.values():
        alike = [[group[position] for position in positions] for group in groups]
        rows = targets
        if len(positions_by_scheme) > 1:
            rows = torch.cat([parts[position] for position in positions], 1)
        results |= _solve_alike(block, alike, rows, factor, regroup, block_size, grids)
    return results


def _solve_alike(
    block: Block,
    groups: Sequence[Sequence[Layer]],
    targets: Tensor,
    factor: Factor,
    regroup: bool,
    block_size: int,
    grids: Mapping[str, Grid] | None,
) -> dict[str, QuantizedWeight]:
    """`solve` for layers of one scheme."""
    scheme, heights = groups[0][0].scheme, [len(layer.weight) for layer in groups[0]]
    regroup = regroup and scheme.group_size != WHOLE_ROW
    grids = grids or choose_grids(block, groups, targets, factor, regroup)
    whole = Grid.cat([grids[layer.name] for group in groups for layer in group])
    stacked = whole.split([sum(heights)] * len(groups))

    columns = torch.arange(targets.shape[2], device=targets.device)
    runs = columns // scheme.group_width(len(columns))
    indices = runs[factor.order.flip(1).argsort(1)] if regroup else runs.expand_as(factor.order)

    # Once the grids are chosen, rows are independent, so each process takes some.
    chunks = torch.arange(sum(heights)).chunk(block.processes)
    shares = [slice(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks]
    sweep_rows = partial(_sweep, targets, stacked, indices, factor, scheme, block_size)
    codes = torch.cat(block.map(sweep_rows, shares), 1)

    results = {}
    for group, stacked_codes, index in zip(groups, codes, indices, strict=True):
        for layer, own in zip(group, stacked_codes.split(heights), strict=True):
            grid = grids[layer.name]
            results[layer.name] = QuantizedWeight(own, grid, scheme, index if regroup else None)
    return results


def choose_grids(
    block: Block,
    groups: Sequence[Sequence[Layer]],
    targets: Tensor,
    factor: Factor,
    regroup: bool = False,
) -> dict[str, Grid]:
    """The grids that `solve` would take."""
    importances = factor.lower.diagonal(dim1=1, dim2=2).square()
    if regroup:  # a group is then a run of columns in the order of their visits
        targets = take_columns(targets, factor.order.flip(1))
        importances = importances.flip(1)
    else:
        importances = importances.gather(1, factor.order.argsort(1))
    weights, importance = {}, {}
    for group, target, squares in zip(groups, targets, importances, strict=True):
        parts = target.split([len(layer.weight) for layer in group])
        for layer, part in zip(group, parts, strict=True):
            weights[layer.name], importance[layer.name] = part, squares
    return block.observe_layers(weights, importance)


def _sweep(
    targets: Tensor,
    grids: list[Grid],
    indices: Tensor,
    factor: Factor,
    scheme: Scheme,
    block_size: int,
    rows: slice,
) -> Tensor:
    """The codes of some rows of every matrix."""
    if targets.device.type == "mps":
        # It has no kernel for the sweep, and shares its memory with the CPU, which has one.
        on_cpu = Factor(*(part.cpu() for part in vars(factor).values()))
        problem = targets.cpu(), [grid.to("cpu") for grid in grids], indices.cpu(), on_cpu
        return _sweep(*problem, scheme, block_size, rows).to(targets.device)
    errors = factor.arrange(targets[:, rows])
    own_grids = [grid.map(itemgetter(rows)) for grid in grids]
    sweep = Sweep.start(errors, own_grids, indices.gather(1, factor.order), scheme)
    kernel = choose_kernel(targets.device)
    pivots = factor.lower.diagonal(dim1=1, dim2=2)
    for stop in range(errors.shape[1], 0, -block_size):
        start = max(stop - block_size, 0)
        shares = factor.lower[:, start:, start:stop] / pivots[:, None, start:stop]
        inside, outside = shares[:, : stop - start], shares[:, stop - start :]
        # All earlier errors arrive in one product. The kernel adds those from within the run.
        values = torch.baddbmm(errors[:, start:stop], outside.mT, errors[:, stop:])
        kernel(sweep, values, inside.contiguous(), start)
    return factor.restore(sweep.codes)
