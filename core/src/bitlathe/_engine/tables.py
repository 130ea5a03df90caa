"""Quantize the output layer or the embeddings in runs of rows, so that memory stays bounded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bitlathe._engine.block import observe
from bitlathe._engine.network import Visit
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockPlan, BlockRecord, BlockResult
from bitlathe._plan.scale_range import ScaleRange
from bitlathe._plan.tables import table_runs
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import relative_error
from bitlathe.contracts import Grid, Layer, LayerSpec, QuantizedWeight
from bitlathe.contracts._panels import lone_panel

QuantizeBlock = Callable[[Visit, BlockPlan], BlockResult]


def quantize_table(
    visit: Visit, plan: BlockPlan, plugins: Plugins, scale_range: ScaleRange, solve: QuantizeBlock
) -> BlockResult:
    """An algorithm sees each run of the head's rows as a block with one layer."""
    ((spec, scheme),) = plan.schemes.items()
    layout = visit.runner.layout
    runs = table_runs(spec, is_divisible=not plan.limits.type_of(scheme).spans_rows)
    is_head = plan.is_tied or spec.name == layout.head
    source = layout.layers[layout.head or ""] if is_head else spec
    codes = torch.empty(spec.shape, dtype=torch.uint8)
    parts, norms = [], []
    for rows, parameters in zip(runs, read_rows(visit.runner.model, source, runs), strict=True):
        weight = parameters[source.weight.parameter]
        if is_head:
            with visit.runner.holding(parameters):
                part = solve(replace(visit, name=source.name), as_head(plan, source, len(weight)))
        else:
            layer = Layer(spec.name, weight.to(visit.runner.device), scheme)
            part = _round(layer, plan, plugins, scale_range)
        result = part.weights[source.name].to("cpu")
        codes[rows] = result.codes
        part.weights[source.name] = replace(result, codes=codes[rows])
        parts.append(part)
        norms.append(float(weight.norm()))
    return _joined(spec.name, source.name, parts, codes, norms)


def read_rows(
    model: Model, spec: LayerSpec, selections: Sequence[slice | Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Each selection's rows of a table's weight and bias, in float32."""
    names = [slot.parameter for slot in (spec.weight, spec.bias) if slot]
    wholes = {name: model.read([name], model.exact_dtype(name))[name] for name in names}
    for rows in selections:
        yield {name: whole[rows].float() for name, whole in wholes.items()}


def as_head(plan: BlockPlan, head: LayerSpec, height: int) -> BlockPlan:
    """A table's plan for some of its rows, under the head's name."""
    ((spec, scheme),) = plan.schemes.items()
    part = replace(head, shape=(height, spec.shape[1]))
    methods = {head.name: plan.methods[spec.name]}
    return replace(plan, name=head.name, schemes={part: scheme}, methods=methods)


def _round(layer: Layer, plan: BlockPlan, plugins: Plugins, scale_range: ScaleRange) -> BlockResult:
    """A lookup has no inputs to weigh the columns by, or to make up for errors with."""
    panel = lone_panel(layer.name, layer.scheme, plan.limits)
    losses = scale_range.check({layer.name: layer}, panel)
    grid = observe(plugins, layer.name, layer.weight, layer.scheme, plan.limits)
    weight = QuantizedWeight.nearest(layer.weight, grid, layer.scheme)
    record = BlockRecord(
        notes={loss: [name] for name, loss in losses.items()},
        weight_errors={layer.name: relative_error(weight.dequantize(), layer.weight)},
    )
    return BlockResult(layer.name, {layer.name: weight}, record=record)


def _joined(
    name: str, key: str, parts: list[BlockResult], codes: Tensor, norms: list[float]
) -> BlockResult:
    """The runs' results, which call the table `key`, as one."""
    first = parts[0]
    grid = Grid.cat([part.weights[key].grid for part in parts])
    weight = replace(first.weights[key], codes=codes, grid=grid)
    floats = {bias: torch.cat([part.floats[bias] for part in parts]) for bias in first.floats}
    errors = torch.tensor([part.record.weight_errors[key] for part in parts])
    shares = torch.nn.functional.normalize(torch.tensor(norms), dim=0)
    record = BlockRecord(
        notes={message: [name] for part in parts for message in part.record.notes},
        weight_errors={name: float((errors * shares).norm())},
    )
    return BlockResult(name, {name: weight}, floats, record, ranges=first.ranges)
