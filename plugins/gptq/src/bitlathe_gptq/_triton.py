"""The column loop as one Triton kernel. Each program keeps a tile of rows in registers."""

# Triton reads annotations as part of the kernel's source, so only constants can carry them.
# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from bitlathe_gptq._sweep import Sweep


def sweep_in_triton(sweep: Sweep, values: Tensor, shares: Tensor, start: int) -> None:
    items, run, rows = values.shape
    padded = triton.next_power_of_2(run)
    tile = min(max(4096 // padded, 4), 128)
    with torch.cuda.device(values.device if values.is_cuda else -1):
        column_loop[(triton.cdiv(rows, tile), items)](
            *(values, shares, *sweep.tensors()),
            *(start, rows, sweep.errors.shape[1], sweep.scales.shape[1], float(sweep.max_code)),
            RUN=run,
            PADDED=padded,
            TILE=tile,
            HALVINGS=len(sweep.thresholds).bit_length() - 1,
        )


@triton.jit
def column_loop(
    values,
    shares,
    errors,
    codes,
    scales,
    zeros,
    offsets,
    groups,
    levels,
    thresholds,
    start,
    rows,
    columns,
    group_count,
    max_code,
    RUN: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    HALVINGS: tl.constexpr,
):
    item = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    local = tl.arange(0, PADDED)
    live = row < rows
    tile = values + (item * RUN + local[:, None]) * rows + row[None, :]
    inside = (local[:, None] < RUN) & live[None, :]
    pending = tl.load(tile, mask=inside, other=0.0)
    # Errors stay in registers until the end, so that no thread reads what another has rewritten.
    place = (item * columns + start + local[:, None]) * rows + row[None, :]
    remainders = tl.load(errors + place, mask=inside, other=0.0)
    for step in range(RUN):
        current = RUN - 1 - step
        column = item * columns + start + current
        grid = (item * group_count + tl.load(groups + column)) * rows + row
        scale = tl.load(scales + grid, mask=live, other=1.0)
        zero = tl.load(zeros + grid, mask=live, other=0.0)
        offset = tl.load(offsets + grid, mask=live, other=0.0)
        chosen = local[:, None] == current
        value = tl.sum(tl.where(chosen, pending, 0.0), 0)
        steps = tl.div_rn(value - offset, scale)
        if HALVINGS > 0:  # a binary search of the table
            below = tl.zeros((TILE,), tl.int32)
            for halving in tl.static_range(HALVINGS):
                upper = below + (1 << (HALVINGS - 1 - halving))
                below = tl.where(steps > tl.load(thresholds + upper - 1), upper, below)
            level = tl.load(levels + below)
            code = below.to(tl.uint8)
        else:
            level = tl.minimum(tl.maximum(steps, -zero), max_code - zero)
            level = (level + 12582912.0) - 12582912.0  # 1.5 * 2^23 rounds half to even
            code = (level + zero).to(tl.uint8)
        error = tl.sum(tl.where(chosen, remainders, 0.0), 0) - offset - level * scale
        remainders = tl.where(chosen, error[None, :], remainders)
        tl.store(codes + column * rows + row, code, mask=live)
        share = tl.load(
            shares + (item * RUN + current) * RUN + local, mask=local < current, other=0.0
        )
        pending += share[:, None] * error[None, :]
    tl.store(tile, pending, mask=inside)
    tl.store(errors + place, remainders, mask=inside)
