"""One whole run, from the user's flags to the published folder. Start reading here."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from bitlathe import hooks
from bitlathe._checkpoint.folder import require_disk_space
from bitlathe._checkpoint.workspace import begun_by_another_release
from bitlathe._checkpoint.writer import Destination, Writer
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest, stack
from bitlathe._data.calibration_set import CalibrationSet, read_calibration_set
from bitlathe._data.sources import read_rows
from bitlathe._engine.allocation import allocate
from bitlathe._engine.device import choose_device, free_memory, uses_cpu_bfloat16
from bitlathe._engine.network import Network
from bitlathe._engine.output_hessians import OutputHessians
from bitlathe._engine.quantizing import quantize_blocks
from bitlathe._engine.tuning import tune_model
from bitlathe._engine.world import Machine, World
from bitlathe._jobs.evaluate import RunScorer
from bitlathe._jobs.failures import explained_failures
from bitlathe._jobs.shrinking import shorten_until_it_fits, shrink_until_it_fits
from bitlathe._jobs.step_check import require_same_output, steps_to_prove
from bitlathe._model.files import ModelFiles
from bitlathe._model.in_memory import InMemory
from bitlathe._model.model import Model
from bitlathe._model.source import Source, open_model
from bitlathe._model.untying import stores_tie_twice
from bitlathe._plan.memory import MEASURED_SEQUENCES, Resources, available_memory, default_memory
from bitlathe._plan.schedule import Schedule, make_schedule, with_allocation
from bitlathe._plan.target import require_no_problems
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.merging import make_request, resuming
from bitlathe._recipe.record import Provenance, installed_versions
from bitlathe._recipe.request import Request
from bitlathe._support.clock import Clock
from bitlathe.contracts import Plan, Recipe, Result
from bitlathe.errors import DataError, ProcessError

Value = TypeVar("Value")

_SAVING = (
    "lower --max-memory, or on a GPU pass --offload-activations; or else lower --batch-size or "
    "--seqlen, and start again with --overwrite"
)


def quantize(
    source: Source,
    folder: Path,
    overwrite: bool,
    keywords: Mapping[str, Any],
    listeners: Sequence[object],
) -> Result:
    # Plan, from the config and the tensors' headers alone.
    keywords, tokenizer = _without_tokenizer(source, keywords)
    request = make_request(keywords, Catalog())
    world = World.join(request.settings.device)
    if begun := world.on_leader(partial(begun_by_another_release, folder)):
        request = resuming(request, keywords, begun)
    plugins = request.load_plugins(listeners if world.is_leader else None)
    files = request.files(source, plugins, tokenizer)
    resources = _resources(request, world)
    model, schedule = _checked_plan(request, files, plugins, resources)

    clock, recipe = Clock(), schedule.plan.recipe
    cpu_bfloat16 = uses_cpu_bfloat16(schedule.plan.device)
    destination = Destination(folder, overwrite, request.inputs, request.settings.force)
    with ExitStack() as exits:
        # Claim the output folder, fetch the data and the weights, and take up an earlier attempt.
        exits.enter_context(explained_failures(folder, _SAVING if request.needs_data else None))
        writer = exits.enter_context(Writer(destination, model, schedule.targets, world.on_leader))
        data = _calibration(request, recipe, model, plugins, world)
        sequences = data.for_blocks
        writer.require_space(schedule.spilled_bytes)
        _download(model.files)
        rules = writer.begin(_provenance(request, schedule, model, data, plugins, world))
        writer.require_space(schedule.spilled_bytes)  # again, as stale blocks may have gone
        # The other processes may be on machines that cannot see the output.
        spill = (
            writer.spill if world.is_leader else exits.enter_context(tempfile.TemporaryDirectory())
        )
        machine = Machine(world, resources.memory, Path(spill), cpu_bfloat16=cpu_bfloat16)
        if steps_to_prove(plugins) and not (request.settings.force or writer.is_resuming()):
            world.on_leader(partial(require_same_output, model, data, machine, plugins))
        clock.lap("prepare")

        def walk_back(work: Callable[[Network], Value], sequences: list[Batch]) -> Value:
            def attempt(shortened: list[Batch]) -> Value:
                return work(Network(model, world.share(shortened), machine))

            return shorten_until_it_fits(attempt, sequences, machine, plugins.notice)

        # With a size budget, measure the model and plan again with the chosen schemes.
        if schedule.budget:
            if not rules:
                measured = sequences[: max(MEASURED_SEQUENCES, world.size)]
                plugins.notice(f"Measuring each layer's sensitivity on {len(measured)} sequences.")
                choose = partial(
                    allocate, schedule=schedule, budget=schedule.budget, plugins=plugins
                )
                rules = walk_back(choose, measured)
            schedule = with_allocation(schedule, rules, request, model, plugins, resources)
            plugins.notice(f"Chose {_count_schemes(schedule.plan)}.")
            clock.lap("measure")

        # For an algorithm that asks, measure how much each layer's outputs matter.
        writer.lay_out(schedule.targets, rules)
        hessians = OutputHessians(machine.spill)
        if request.weighs_outputs:
            finished = writer.finished()
            waiting = [block for block in schedule.blocks if block.name not in finished]
            measured = data.some(max(MEASURED_SEQUENCES, world.size))
            plugins.notice(f"Weighing each layer's outputs on {len(measured)} sequences.")
            walk_back(partial(hessians.measure, plans=waiting, seed=recipe.seed), measured)
            clock.lap("weigh outputs")

        # Quantize and write one block at a time.
        def quantize_the_rest(batch_size: int, machine: Machine) -> None:
            with Network(model, stack(world.share(sequences), batch_size), machine) as network:
                finished = writer.finished()
                for result in quantize_blocks(network, schedule, plugins, finished, hessians):
                    writer.add(result)
                    del result  # before the next block is loaded

        use = schedule.device_use
        roomy = replace(machine, device_room=use.room)
        shrink_until_it_fits(quantize_the_rest, use.batch_size, roomy, plugins.notice)

        # Let steps tune the finished model as a whole.
        if plugins.steps_with(hooks.bitlathe_tune_model):
            clock.lap(None)
            kept_aside = len(data.sequences) - len(sequences)

            def tune(shortened: list[Batch]) -> None:
                writer.tune(
                    partial(tune_model, model, shortened, kept_aside, machine, schedule, plugins)
                )

            shorten_until_it_fits(tune, data.sequences, machine, plugins.notice)
            clock.lap("tune")
        scorer = RunScorer(plugins, files.access, world.device, files, data.unseen)
        return writer.publish(clock.seconds, scorer)


def plan(source: Source, keywords: Mapping[str, Any]) -> Plan:
    keywords, tokenizer = _without_tokenizer(source, keywords)
    request = make_request(keywords, Catalog())
    world = World(choose_device(request.settings.device))
    plugins = request.load_plugins([])
    model = open_model(request.files(source, plugins, tokenizer), plugins, runnable=False)
    # Rows given in Python may be an iterator, which a look at the first would use up.
    if request.needs_data and request.data.is_named:
        next(read_rows(request.data, plugins), None)
    return make_schedule(request, model, plugins, _resources(request, world)).plan


def _checked_plan(
    request: Request, files: ModelFiles, plugins: Plugins, resources: Resources
) -> tuple[Model, Schedule]:
    model = open_model(files, plugins, runnable=request.needs_data or bool(steps_to_prove(plugins)))
    schedule = make_schedule(request, model, plugins, resources)
    require_no_problems(schedule.plan, request.settings.force)
    # Only their values show whether a tied output layer is a copy of the embeddings.
    if stores_tie_twice(model) and files.bytes_to_download():
        plugins.notice("Downloading the weights, to see whether the output layer is tied.")
        _download(files)
        return _checked_plan(request, files, plugins, resources)
    return model, schedule


def _without_tokenizer(source: Source, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Only a model object takes one. Elsewhere the name may be a plugin's option."""
    rest = dict(keywords)
    return rest, None if isinstance(source, str | PathLike) else rest.pop("tokenizer", None)


def _resources(request: Request, world: World) -> Resources:
    asked = request.settings.max_memory
    memory, on_device = default_memory(), free_memory(world.device)
    if world.device.type == "mps":
        # Its memory is the RAM itself, so moving activations there frees none.
        memory, on_device = 0, min(on_device, max(available_memory() - int(asked or 0), 0))
    memory = memory if asked is None else int(asked)
    return Resources(world.device, memory // world.neighbours, world.size, on_device)


def _calibration(
    request: Request, recipe: Recipe, model: Model, plugins: Plugins, world: World
) -> CalibrationSet:
    if not request.needs_data:
        return CalibrationSet()
    data = read_calibration_set(request.data, recipe, Encoder(model, plugins), plugins.notice)
    data = replace(data, share_aside=request.share_aside)
    if len(data.for_blocks) < world.size:
        raise DataError(f"{world.size} processes need at least as many sequences.")
    return data


def _download(files: ModelFiles) -> None:
    require_disk_space((files.base or files).folder, files.bytes_to_download())
    files.download(weights=True)


def _provenance(
    request: Request,
    schedule: Schedule,
    model: Model,
    data: CalibrationSet,
    plugins: Plugins,
    world: World,
) -> Provenance:
    others = *request.companions, *request.method_plugins
    files, base = model.files, model.files.base
    provenance = Provenance(
        source=None if isinstance(files, InMemory) else files.name,
        revision=files.revision(),
        base=base.name if base else None,
        base_revision=base.revision() if base else None,
        data_digest=digest(data.own) if data.own else None,
        calibration_tokens=count_tokens(data.sequences),
        budget=schedule.budget.text if schedule.budget else None,
        device=world.device.type,
        versions=installed_versions([*plugins.selected, *request.packers, *others]),
    )
    for other in world.gather(provenance):
        if changed := provenance.differences(other):
            raise ProcessError(f"The processes of this run differ in: {changed}.")
    if request.repeats and (changed := provenance.differences(request.repeats)):
        plugins.notice(f"This differs from the recipe's own run in: {changed}.")
    return provenance


def _count_schemes(plan: Plan) -> str:
    counts = Counter(scheme for _, scheme in plan.quantized)
    return "; ".join(f"{count} x {scheme}" for scheme, count in counts.most_common())
