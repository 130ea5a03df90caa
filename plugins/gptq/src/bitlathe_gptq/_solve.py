"""GPTQ (Frantar et al., 2022) in the LDLQ form, which gives the same codes from one factor.

With H = L L^T, errors E = W - Q, and columns visited from the last to the first:

    v_j = W_j + sum over k > j of E_k L_kj / L_jj        Q_j = round(v_j)

The loss is the sum of L_jj^2 |v_j - Q_j|^2, so L_jj^2 is a column's importance to the observer.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from bitlathe.contracts import Block, Grid, QuantizedWeight, Scheme
from bitlathe_gptq._batches import Group
from bitlathe_gptq._hessian import Factor
from bitlathe_gptq._sweep import Sweep, choose_kernel


def solve(
    block: Block,
    groups: list[Group],
    targets: Tensor,
    factor: Factor,
    regroup: bool = False,
    block_size: int = 128,
) -> dict[str, QuantizedWeight]:
    """Quantize `targets`, which are laid out as `stack_weights(groups)` is."""
    members = defaultdict(list)
    for position, layer in enumerate(groups[0]):
        members[layer.scheme].append(position)
    parts = targets.split([len(layer.weight) for layer in groups[0]], 1)
    results = {}
    for scheme, positions in members.items():
        rows = targets if len(members) == 1 else torch.cat([parts[p] for p in positions], 1)
        regrouped = regroup and scheme.group_size != -1
        # Rows are independent, so each process takes some.
        work = partial(_solve_rows, block, factor, scheme, regrouped, block_size)
        shares = block.map(work, rows.chunk(block.processes, 1))
        codes, scales, zeros = (torch.cat([share[n] for share in shares], 1) for n in range(3))
        for item, group in enumerate(groups):
            index, stop = shares[0][3][item] if regrouped else None, 0
            for layer in (group[position] for position in positions):
                own = item, slice(stop, stop := stop + len(layer.weight))
                grid = Grid(scales[own], zeros[own])
                results[layer.name] = QuantizedWeight(codes[own], grid, scheme, index)
    return results


def _solve_rows(
    block: Block, factor: Factor, scheme: Scheme, regroup: bool, block_size: int, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, scales, zero points and group indices."""
    grids, indices = _choose_grids(block, targets, factor, scheme, regroup)
    codes = factor.restore(_sweep(block, targets, grids, indices, factor, scheme, block_size))
    scales, zeros = torch.stack([g.scales for g in grids]), torch.stack([g.zeros for g in grids])
    return codes, scales, zeros, indices


def _choose_grids(
    block: Block, targets: Tensor, factor: Factor, scheme: Scheme, regroup: bool
) -> tuple[list[Grid], Tensor]:
    """Each matrix's grid, and the group of each of its columns."""
    columns = torch.arange(targets.shape[2], device=targets.device)
    runs = columns // scheme.group_width(len(columns))
    grids, indices = [], []
    for target, order, lower in zip(targets, factor.order, factor.lower, strict=True):
        importance = lower.diagonal().square()
        if regroup:
            visited = order.flip(0)
            grids.append(block.observe(target[:, visited], scheme, importance.flip(0)))
            indices.append(runs[visited.argsort()])
        else:
            grids.append(block.observe(target, scheme, importance[order.argsort()]))
            indices.append(runs)
    return grids, torch.stack(indices)


def _sweep(
    block: Block,
    targets: Tensor,
    grids: list[Grid],
    indices: Tensor,
    factor: Factor,
    scheme: Scheme,
    block_size: int,
) -> Tensor:
    errors = factor.arrange(targets)
    sweep = Sweep(
        errors=errors,
        codes=torch.empty_like(errors, dtype=torch.uint8),
        scales=torch.stack([grid.scales.T for grid in grids]).contiguous(),
        zeros=torch.stack([grid.zeros.T for grid in grids]).float().contiguous(),
        groups=indices.gather(1, factor.order),
        max_code=scheme.max_code,
    )
    kernel = choose_kernel(block)
    pivots = factor.lower.diagonal(dim1=1, dim2=2)
    for stop in range(errors.shape[1], 0, -block_size):
        start = max(stop - block_size, 0)
        shares = factor.lower[:, start:, start:stop] / pivots[:, None, start:stop]
        inside, outside = shares[:, : stop - start], shares[:, stop - start :]
        # All earlier errors arrive in one product. The kernel adds those from within the run.
        values = torch.baddbmm(errors[:, start:stop], outside.mT, errors[:, stop:])
        kernel(sweep, values, inside.contiguous(), start)
    return sweep.codes
