"""Solve layers that share an input as one matrix, and experts of one shape as one batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from bitlathe.contracts import Block, Layer, LayerSpec, Stage

Group = tuple[Layer, ...]

# Constants, not shares of free memory: results must not depend on what else is running.
_BATCH_ELEMENTS = 2**26
_CUDA_BATCH_ELEMENTS = 2**29
# A CPU reuses the memory of a small part, where a large one gets new pages at every step.
_CPU_PART_ELEMENTS = 2**22


def batches(stage: Stage) -> Iterator[list[Group]]:
    """The stage's groups, in lists that agree in shapes and schemes."""
    alike = defaultdict(list)
    for group in stage.groups:
        alike[tuple((layer.weight.shape, layer.scheme) for layer in group)].append(group)
    for groups in alike.values():
        size = _batch_size(*_shape(groups[0]), groups[0][0].weight.device)
        yield from (groups[start : start + size] for start in range(0, len(groups), size))


def parts(block: Block, groups: list[Group]) -> Iterator[list[Group]]:
    """One of `batches`, whose statistics are gathered together, in the lists to solve together."""
    size = _part_size(*_shape(groups[0]), block.device) * block.processes
    return (groups[start : start + size] for start in range(0, len(groups), size))


def stack_weights(groups: list[Group]) -> Tensor:
    """[groups, the rows of all of a group's layers, columns]."""
    rows = torch.cat([layer.weight for group in groups for layer in group])
    return rows.unflatten(0, (len(groups), -1))


def estimate_memory(
    layers: list[LayerSpec], copies: float = 3.5, device: torch.device | None = None
) -> int:
    """A Hessian and its factor, or the factor and `copies` of the weights, for the worst batch."""
    device = device or torch.accelerator.current_accelerator(check_available=True)
    rows_by_input: Counter[tuple[str, int, bool]] = Counter()
    for layer in layers:
        owner = layer.name.rpartition(".")[0] if layer.is_expert else layer.fused_into
        rows_by_input[owner or layer.name, layer.shape[1], layer.is_expert] += layer.shape[0]
    experts = len({owner for owner, _, is_expert in rows_by_input if is_expert})
    floats = [0.0]
    for (_, columns, is_expert), rows in rows_by_input.items():
        count = min(experts, _batch_size(rows, columns, device)) if is_expert else 1
        solved = min(count, _part_size(rows, columns, device))
        floats.append(columns * max(count * 2 * columns, solved * (columns + copies * rows)))
    return int(4 * max(floats))


def _shape(group: Group) -> tuple[int, int]:
    return sum(len(layer.weight) for layer in group), group[0].weight.shape[1]


def _part_size(rows: int, columns: int, device: torch.device | None) -> int:
    if device and device.type != "cpu":
        return _batch_size(rows, columns, device)
    return max(1, _CPU_PART_ELEMENTS // (columns * (rows + columns)))


def _batch_size(rows: int, columns: int, device: torch.device | None) -> int:
    elements = _CUDA_BATCH_ELEMENTS if device and device.type == "cuda" else _BATCH_ELEMENTS
    return max(1, elements // (columns * (rows + columns)))
