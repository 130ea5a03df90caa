"""The block loop: load, quantize, pack and check, advance, write."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe._checkpoint.shards import Shards
from bitlathe._checkpoint.workspace import BlockRecord, Workspace
from bitlathe._data.batches import Batch
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.packing import pack_layer, unpack_layer
from bitlathe._engine.runner import Runner
from bitlathe._model.model import require_finite
from bitlathe._plan.contents import Contents
from bitlathe._plan.job import Job

_COPY_BYTES = 32 * 2**20


@torch.no_grad()
def quantize_blocks(job: Job, batches: list[Batch], workspace: Workspace, spill: Path) -> None:
    plan, shards = job.plan, workspace.shards
    units = [unit for unit in job.units if unit]
    last = max(number for number, unit in enumerate(units) if job.units[unit].packed)
    _copy(job, job.units[None], shards)
    with Runner(
        job.model, plan.device, job.budget, spill, plan.recipe.offload_activations
    ) as runner:
        streams = runner.start(batches, job.streams) if job.streams else []
        for number, unit in enumerate(units):
            resumed, upcoming = unit in workspace.finished, next(iter(units[number + 1 :]), None)
            # The data need go no further than the last block that has something to quantize.
            carried, advance = streams if number <= last else [], number < last
            if carried or not resumed:
                seed = plan.recipe.seed * 100_003 + number
                with (
                    runner.loaded(unit, upcoming),
                    closing(LoadedBlock(job, runner, carried, unit, seed)) as block,
                ):
                    if resumed:
                        _replay(job, block, shards, advance)
                    else:
                        workspace.finish_block(unit, _quantize(job, runner, block, shards, advance))
                del block
            job.plugins.call(
                "block_finished", name=unit, finished=number + 1, total=len(units), resumed=resumed
            )


def _quantize(
    job: Job, runner: Runner, block: LoadedBlock, shards: Shards, advance: bool
) -> BlockRecord:
    contents = job.units[block.name]
    results = job.plugins.call("quantize_block", block=block) if block.layers else {}
    for layer in contents.packed:
        result: Any = (results or {}).get(layer.spec.name)
        shards.write_all(pack_layer(job, layer, result))
        block.use(layer.spec.name, result)
    _copy(job, contents, shards)
    shards.write_all(block.adjusted)
    for name, slot in contents.extracted.items():
        shards.write(name, runner.tensor(slot).to("cpu", contents.tensors[name].dtype))

    tokens = block.finish(advance)
    experts = {}
    for spec in (layer.spec for layer in contents.packed if job.streams):
        if spec.is_expert:
            experts[spec.name.rpartition(".")[0]] = tokens[spec.name]
        if not tokens[spec.name]:
            block.note("no calibration token reached it, so it is rounded without data", spec.name)
    return BlockRecord(notes=dict(block.notes), tokens_per_expert=experts)


def _replay(job: Job, block: LoadedBlock, shards: Shards, advance: bool) -> None:
    """Carry the calibration data through a block that an earlier attempt wrote."""
    for layer in job.units[block.name].packed:
        tensors = {key: shards.read(f"{layer.stored_name}.{key}") for key in layer.tensors}
        block.use(layer.spec.name, unpack_layer(job, layer, tensors))
    for name in block.vectors:
        block.adjust(name, shards.read(job.plan.layout.sources[name][0]))
    block.finish(advance)


def _copy(job: Job, contents: Contents, shards: Shards) -> None:
    """Copy byte for byte, a piece at a time."""
    source, unused = job.model.source, set(job.model.conversion.unused)
    for name in contents.copied:
        spec = source.tensors[name]
        step = _COPY_BYTES // spec.dtype.itemsize
        for start in range(0, spec.nbytes // spec.dtype.itemsize, step):
            piece: Tensor = source.read(name).reshape(-1)[start : start + step]
            if name not in unused:
                require_finite(piece, f"The tensor {name} of {job.plan.model}")
            shards.write(name, piece, start)
