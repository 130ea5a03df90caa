"""Small experts side by side, so that an accelerator serves many of them in one launch."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from bitlathe.contracts._layout import LayerSpec
from bitlathe.contracts._limits import GridLimits
from bitlathe.contracts._weights import Grid, QuantizedWeight, Scheme
from bitlathe.manifest import WHOLE_ROW

Value = TypeVar("Value", Tensor, Grid, QuantizedWeight)

# A larger layer keeps a card busy by itself.
_LARGEST_JOINED = 2**24
_JOINED_ELEMENTS = 2**28


def most_at_once(spec: LayerSpec, device: torch.device, elements: int) -> int:
    """How many layers like this one to join, if each takes `elements` of memory."""
    if device.type == "cpu" or not spec.is_expert or spec.size > _LARGEST_JOINED:
        return 1
    return max(_JOINED_ELEMENTS // elements, 1)


@dataclass(frozen=True, eq=False)
class Panel:
    """Alike layers as one wide matrix: the first one's columns, then the second one's, and so on.

    Under the panel's `scheme` and `limits`, no group or scale reaches from one layer to the next.
    """

    names: tuple[str, ...]
    scheme: Scheme
    limits: GridLimits
    _layer_scheme: Scheme

    def join(self, values: Mapping[str, Value]) -> Value:
        """The panel's weight, importance, grid or result, from its layers'."""
        parts: list[Any] = [values[name] for name in self.names]
        return _side_by_side(parts, self.scheme) if parts[1:] else parts[0]

    def split(self, whole: Value) -> dict[str, Value]:
        """The inverse of `join`. A plain tensor's parts are views of it."""
        count = len(self.names)
        parts: Any
        if count == 1:
            parts = [whole]
        elif isinstance(whole, Tensor):
            parts = whole.chunk(count, -1)
        elif isinstance(whole, Grid):
            parts = _grids_apart(whole, count)
        else:
            pairs = zip(_apart(whole.codes, count), _grids_apart(whole.grid, count), strict=True)
            parts = [QuantizedWeight(codes, grid, self._layer_scheme) for codes, grid in pairs]
        return dict(zip(self.names, parts, strict=True))


def find_panels(
    schemes: Mapping[LayerSpec, Scheme],
    limits: GridLimits,
    device: torch.device,
    values: Mapping[str, Any] | None = None,
) -> list[Panel]:
    """Each layer in one panel. With `values`, layers join only if theirs can be joined too."""
    alike = defaultdict(list)
    for spec, scheme in schemes.items():
        most = most_at_once(spec, device, spec.size) if _ends_evenly(spec, scheme, limits) else 1
        form = None if values is None or most == 1 else _form(values.get(spec.name), scheme)
        alike[spec.shape, scheme, most, form if most > 1 else spec.name].append(spec.name)
    return [
        _panel(tuple(names[start : start + most]), columns, scheme, limits)
        for ((_, columns), scheme, most, _), names in alike.items()
        for start in range(0, len(names), most)
    ]


def lone_panel(name: str, scheme: Scheme, limits: GridLimits) -> Panel:
    return Panel((name,), scheme, limits, scheme)


def _panel(names: tuple[str, ...], columns: int, scheme: Scheme, limits: GridLimits) -> Panel:
    if len(names) == 1:
        return lone_panel(names[0], scheme, limits)
    kind = limits.type_of(scheme)
    if kind.outer_block and kind.outer_block[1] == WHOLE_ROW:
        kind = replace(kind, outer_block=(kind.outer_block[0], columns))
    bounded = replace(scheme, group_size=scheme.group_width(columns))
    return Panel(names, bounded, replace(limits, number_types=(kind,)), scheme)


def _ends_evenly(spec: LayerSpec, scheme: Scheme, limits: GridLimits) -> bool:
    _, outer_width = limits.type_of(scheme).outer_block or (1, WHOLE_ROW)
    widths = {scheme.group_size, outer_width} - {WHOLE_ROW}
    return all(spec.shape[1] % width == 0 for width in widths)


def _form(value: Any, scheme: Scheme) -> Hashable:
    """Equal for values that can be joined. A plugin's odd result is left alone, to be named."""
    if isinstance(value, Tensor) and value.ndim:
        return value.shape, value.dtype, value.device
    if type(value) is Grid:
        parts = {name: _form(tensor, scheme) for name, tensor in value._by_group().items()}
        return *parts.items(), id(value.levels)
    if type(value) is QuantizedWeight and value.group_index is None and value.scheme == scheme:
        return _form(value.codes, scheme), _form(value.grid, scheme)
    return object()


def _side_by_side(parts: list[Any], scheme: Scheme) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts, -1)
    if isinstance(parts[0], Grid):
        fields = parts[0]._by_group()
        joined = {name: torch.cat([getattr(part, name) for part in parts], -1) for name in fields}
        return replace(parts[0], **joined)
    codes = _side_by_side([part.codes for part in parts], scheme)
    return QuantizedWeight(codes, _side_by_side([part.grid for part in parts], scheme), scheme)


def _apart(matrix: Tensor, count: int) -> tuple[Tensor, ...]:
    """Contiguous parts, by one copy."""
    return matrix.unflatten(1, (count, -1)).transpose(0, 1).contiguous().unbind()


def _grids_apart(grid: Grid, count: int) -> list[Grid]:
    fields = {name: _apart(tensor, count) for name, tensor in grid._by_group().items()}
    return [
        replace(grid, **{name: parts[number] for name, parts in fields.items()})
        for number in range(count)
    ]
