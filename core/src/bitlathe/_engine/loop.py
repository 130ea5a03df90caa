"""The block loop: load, quantize, pack and check, advance, write."""

from collections.abc import Collection
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from bitlathe._checkpoint.output import Output
from bitlathe._checkpoint.packing import result_fault
from bitlathe._checkpoint.workspace import BlockRecord
from bitlathe._clock import Clock
from bitlathe._data.batches import Batch
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.runner import Runner
from bitlathe._plan.checks import able_formats
from bitlathe._plan.job import Job
from bitlathe._plan.scale_range import scale_fault, ways_out
from bitlathe._plan.target import grid_limits
from bitlathe.contracts import QuantizedWeight
from bitlathe.errors import PluginError, RecipeError


@torch.no_grad()
def quantize_blocks(
    job: Job, batches: list[Batch], output: Output, finished: Collection[str], spill: Path
) -> None:
    recipe, units = job.plan.recipe, [unit for unit in job.units if unit]
    last = max(number for number, unit in enumerate(units) if job.units[unit].packed)
    job.world.on_leader(partial(output.write, None, {}))
    with Runner(
        job.model, job.plan.device, job.memory, spill, recipe.offload_activations
    ) as runner:
        clock = Clock()
        streams = runner.start(batches, job.streams) if job.streams else []
        for number, unit in enumerate(units):
            resumed, upcoming = unit in finished, next(iter(units[number + 1 :]), None)
            # The data need go no further than the last block that has something to quantize.
            carried, advance = streams if number <= last else [], number < last
            if carried or not resumed:
                seed = recipe.seed * 100_003 + number
                with (
                    runner.loaded(unit, upcoming),
                    closing(LoadedBlock(job, runner, carried, unit, seed)) as block,
                ):
                    if resumed:
                        _replay(job, block, output, advance)
                    else:
                        _quantize(job, block, output, advance, clock)
                del block
            clock = Clock()
            job.plugins.call(
                "block_finished", name=unit, finished=number + 1, total=len(units), resumed=resumed
            )


def _quantize(job: Job, block: LoadedBlock, output: Output, advance: bool, clock: Clock) -> None:
    clock.lap("load")
    _check_scale_ranges(job, block)
    results = _checked_results(job, block)
    clock.lap("quantize")
    job.world.on_leader(partial(output.write, block.name, results, block.adjusted))
    clock.lap("pack and write")
    for name, result in results.items():
        block.use(name, result)
    tokens = block.finish(advance)
    clock.lap("advance")

    experts = {}
    for spec in (layer.spec for layer in job.units[block.name].packed if job.streams):
        if spec.is_expert:
            experts[spec.name.rpartition(".")[0]] = tokens[spec.name]
        if not tokens[spec.name]:
            block.note("no calibration token reached it, so it is rounded without data", spec.name)
    record = BlockRecord(
        notes=block.all_notes(),
        tokens_per_expert=experts,
        weight_errors={name: block.weight_error(name, result) for name, result in results.items()},
        seconds=clock.seconds,
    )
    job.world.on_leader(partial(output.finish_block, block.name, record))


def _check_scale_ranges(job: Job, block: LoadedBlock) -> None:
    for name, layer in block.layers.items():
        if not (fault := scale_fault(layer.weight, layer.scheme, job.limits)):
            continue
        cause = f"its weights are {fault} for the scales of {job.plan.recipe.format}"
        if job.request.settings.force:
            block.note(f"{cause}, so it is badly rounded", name)
            continue
        formats = {
            format: grid_limits([able], job.model.dtype)
            for format, able in able_formats(job.plan, job.catalog).items()
        }
        spec = job.plan.layout.layers[name]
        remedy = ways_out(job.plan, spec, layer.scheme, layer.weight, formats)
        raise RecipeError(f"{name} cannot be stored: {cause}. {remedy}")


def _checked_results(job: Job, block: LoadedBlock) -> dict[str, QuantizedWeight]:
    results = (job.plugins.call("quantize_block", block=block) if block.layers else None) or {}
    for layer in job.units[block.name].packed:
        name, shape = layer.spec.name, layer.spec.shape
        if fault := result_fault(
            results.get(name), shape, layer.scheme, job.limits, job.plan.regroups
        ):
            raise PluginError(f"The {job.request.algorithm} failed: its result for {name} {fault}.")
    return {name: results[name] for name in block.layers}


def _replay(job: Job, block: LoadedBlock, output: Output, advance: bool) -> None:
    """Carry the calibration data through a block that an earlier attempt wrote."""
    weights, vectors = job.world.on_leader(partial(output.read, block.name, list(block.vectors)))
    for name, weight in weights.items():
        block.use(name, weight)
    for name, vector in vectors.items():
        block.adjust(name, vector)
    block.finish(advance)
