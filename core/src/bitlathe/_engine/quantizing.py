"""The block loop: load a block, quantize it, and take the calibration data through the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.network import Network, Visit
from bitlathe._engine.output_hessians import OutputHessians
from bitlathe._engine.ranges import take_ranges
from bitlathe._engine.rescaling import clip, rescale
from bitlathe._engine.tables import quantize_table
from bitlathe._model.activations import as_a_runtime
from bitlathe._model.folding import fold, round_folded
from bitlathe._plan.blocks import BlockPlan, BlockRecord, BlockResult
from bitlathe._plan.scale_range import ScaleRange
from bitlathe._plan.schedule import Schedule
from bitlathe._plugins.selection import Plugins
from bitlathe._plugins.validation import results_fault
from bitlathe._support.clock import Clock
from bitlathe.contracts import QuantizedWeight
from bitlathe.contracts._weights import row_runs
from bitlathe.errors import PluginError


@torch.no_grad()
def quantize_blocks(
    network: Network,
    schedule: Schedule,
    plugins: Plugins,
    finished: Mapping[str, BlockResult],
    hessians: OutputHessians,
) -> Iterator[BlockResult]:
    """The results of the blocks that an earlier attempt has not `finished`."""
    plans = _blocks_to_visit(schedule.blocks, finished, bool(schedule.streams))
    if not plans:
        return
    clock = Clock()
    blocks = [name for name, plan in plans.items() if not plan.is_table]
    tables = [name for name, plan in plans.items() if plan.is_table and name not in finished]
    for visit in network.visit(blocks, schedule.streams, tables):
        plan = plans[visit.name]
        if not (plan.schemes or plan.sites or plan.passes_data_on):
            visit = replace(visit, streams=[])  # nothing is left that needs the data
        solve = partial(_quantize, plugins, schedule.scale_range, hessians, clock)
        clock.lap("load")
        if plan.name in finished:
            _replay(visit, plan, plugins, finished[plan.name])
        elif plan.is_table:
            result = quantize_table(visit, plan, plugins, schedule.scale_range, solve)
            clock.lap("quantize")
            result.record.seconds.update(clock.seconds)
            yield result
            del result
        else:
            yield solve(visit, plan)
        clock = Clock()


def _blocks_to_visit(
    blocks: Sequence[BlockPlan], finished: Mapping[str, BlockResult], has_data: bool
) -> dict[str, BlockPlan]:
    """A finished block is loaded only to carry data to an unfinished one."""
    last = max((n for n, block in enumerate(blocks) if block.name not in finished), default=-1)
    return {
        block.name: block for block in blocks[: last + 1] if has_data or block.name not in finished
    }


def _quantize(
    plugins: Plugins,
    scale_range: ScaleRange,
    hessians: OutputHessians,
    clock: Clock,
    visit: Visit,
    plan: BlockPlan,
) -> BlockResult:
    rescalings, notes = rescale(visit, plan, plugins)
    rescaled = round_folded(visit.runner.parameters, visit.runner.model, rescalings)
    clock.lap("rescale" if rescalings else "load")
    ranges = take_ranges(visit, plan, plugins)
    visit = replace(visit, rounding=as_a_runtime(plan.sites, ranges.__getitem__, plugins))
    clock.lap("ranges" if ranges else "load")
    with LoadedBlock(visit, plan, plugins) as block:
        for message, layers in notes.items():
            for name in layers:
                block.note(message, name)
        for panel in block.panels():
            for name, loss in scale_range.check(block.layers, panel).items():
                block.note(loss, name)
        originals = {name: layer.weight for name, layer in block.layers.items()}
        block.output_hessians = hessians.read(plan.name, rescalings)
        clip(block, plugins)
        weights = _run_methods(block, plan, plugins)
        clock.lap("quantize")
        # Logits are large, and nothing waits for them.
        experts = _advance(block, plan) if visit.streams and not plan.is_table else {}
        clock.lap("advance")
        record = BlockRecord(
            notes=block.all_notes(),
            tokens_per_expert=experts,
            weight_errors=_errors(block, weights, originals),
            seconds=clock.seconds,
        )
        floats = rescaled | block.adjusted
        return BlockResult(plan.name, weights, floats, record, rescalings, ranges)


def _advance(block: LoadedBlock, plan: BlockPlan) -> dict[str, int]:
    """Take the data through the quantized block. Returns each expert's number of tokens."""
    tokens, experts = block.calibration.finish(advance=plan.passes_data_on), {}
    for spec in plan.schemes:
        if spec.is_expert:
            experts[spec.name.rpartition(".")[0]] = tokens[spec.name]
        if not tokens[spec.name]:
            block.note("no calibration token reached it, so it is rounded without data", spec.name)
    return experts


def _run_methods(
    block: LoadedBlock, plan: BlockPlan, plugins: Plugins
) -> dict[str, QuantizedWeight]:
    """Each algorithm on its layers. A later one sees the earlier ones' results."""
    starters = [each for each in plugins.companions if each.of_kind("algorithm")]
    results: dict[str, QuantizedWeight] = {}
    for method in dict.fromkeys(plan.methods.values()):
        own = plugins.methods[method] if method else plugins
        with block.narrowed([name for name in plan.methods if plan.methods[name] == method], own):
            for algorithm in [own] if method else [*starters, own]:
                block.start = _run_algorithm(block, plan, algorithm)
            results |= block.start
    return {name: results[name] for name in block.layers}


def _run_algorithm(
    block: LoadedBlock, plan: BlockPlan, plugins: Plugins
) -> dict[str, QuantizedWeight]:
    schemes = {spec: scheme for spec, scheme in plan.schemes.items() if spec.name in block.layers}
    results = plugins.call(hooks.bitlathe_quantize_block, block=block) or {}
    (algorithm,) = plugins.of_kind("algorithm")
    if fault := results_fault(results, schemes, plan.limits, plan.regroups, block.device):
        raise PluginError(f"The {algorithm} failed: its result for {fault}.")
    for name in block.layers:
        block.use(name, results[name])
    return {name: results[name] for name in block.layers}


def _errors(
    block: LoadedBlock, weights: Mapping[str, QuantizedWeight], originals: Mapping[str, Tensor]
) -> dict[str, float]:
    """Each layer's distance from its original, as a share of that one's norm."""
    errors: dict[str, float] = {}
    for panel in block.panels(weights):
        weight, original = panel.join(weights), panel.join(originals)
        squares = original.new_zeros(2, original.shape[1])
        for rows in row_runs(original):
            part = replace(weight, codes=weight.codes[rows], grid=weight.grid.map(itemgetter(rows)))
            squares[0] += part.dequantize().to(block.device).sub_(original[rows]).square_().sum(0)
            squares[1] += original[rows].square().sum(0)
        misses, norms = squares.unflatten(1, (len(panel.names), -1)).sum(2).sqrt()
        errors |= dict(zip(panel.names, (misses / norms.clamp(min=1e-30)).tolist(), strict=True))
    return {name: errors[name] for name in weights}


def _replay(visit: Visit, plan: BlockPlan, plugins: Plugins, result: BlockResult) -> None:
    """Carry the calibration data through a block that an earlier attempt wrote."""
    fold(visit.runner.parameters, visit.runner.layout, result.rescalings)
    round_folded(visit.runner.parameters, visit.runner.model, result.rescalings)
    visit = replace(visit, rounding=as_a_runtime(plan.sites, result.ranges.__getitem__, plugins))
    with LoadedBlock(visit, plan, plugins) as block:
        for name, weight in result.weights.items():
            block.use(name, weight)
        for name, vector in result.floats.items():
            block.adjust(name, vector)
        block.calibration.finish(advance=plan.passes_data_on)
