"""Resolve a request against a model. `plan` prints the result, and `quantize` runs it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitlathe._data.sources import read_rows
from bitlathe._engine.world import World
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import Source
from bitlathe._plan import memory
from bitlathe._plan.budget import Budget, make_budget
from bitlathe._plan.contents import Contents, file_notes
from bitlathe._plan.schemes import assign_schemes
from bitlathe._plan.target import Target, common_capabilities, grid_limits, make_targets
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.merge import Request, make_request
from bitlathe._text import some
from bitlathe.contracts import GridLimits, Plan, Recipe, Rule
from bitlathe.errors import ModelError, RecipeError

_CALIBRATION_ON_CPU = {"nsamples": 32, "seqlen": 512, "batch_size": 1}
_CALIBRATION_ON_GPU = {"nsamples": 128, "seqlen": 2048, "batch_size": 8}
_EFFORT_SAMPLES = {"quick": 0.25, "standard": 1, "best": 2}


@dataclass(frozen=True)
class Job:
    request: Request
    catalog: Catalog
    world: World
    model: Model
    plugins: Plugins
    limits: GridLimits
    """What all the formats can hold."""
    streams: int
    """How many copies of the calibration data go through the model: quantized, then float."""
    memory: int
    """The RAM for activations."""
    targets: Sequence[Target] = ()
    budget: Budget | None = None

    @property
    def plan(self) -> Plan:
        return self.targets[0].plan

    @property
    def units(self) -> dict[str | None, Contents]:
        return self.targets[0].units

    @property
    def stored_bytes(self) -> int:
        measures = self.request.settings.has_budget
        return memory.stored_bytes(self.plan, self.model, self.streams, measures, self.world.size)


def prepare_job(
    name: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    listeners: Sequence[object] = (),
    *,
    runnable: bool,
) -> Job:
    catalog = Catalog()
    request = make_request(keywords, catalog)
    settings = request.settings
    world = World.join(settings.device) if runnable else World.alone(settings.device)
    # One process speaks for the run.
    helpers = [p for p in request.helpers if world.is_leader or p.kind != "listener"]
    selected = [request.algorithm, request.packers[0], *helpers]
    plugins = Plugins(selected, request.options, listeners if world.is_leader else ())
    streams = ("none", "inputs", "reference").index(request.algorithm.manifest.calibration)

    revision = settings.revision
    if request.repeats and request.repeats.source == str(name) and not os.path.exists(name):
        revision = revision or request.repeats.revision
    files = ModelFiles(name, revision)
    source = Source(files, _is_convertible(files, catalog))
    needs_data = streams > 0 or settings.has_budget
    skeleton = build_skeleton(
        source.files, settings.trust_remote_code, runnable=runnable and needs_data
    )
    model = Model(source, skeleton, plugins)
    if faults := model.faults():
        raise ModelError(
            f"The weights of {source.files.name} do not fit its config ({some(faults)}): "
            "download or copy the model again."
        )

    limits = grid_limits(request.formats, model.dtype, request.recipe.signed_scales)
    room = memory.default_budget() if settings.max_memory is None else int(settings.max_memory)
    job = Job(request, catalog, world, model, plugins, limits, streams, room // world.neighbours)
    notes = [*request.notes, *_remarks(job)]
    recipe = _size_calibration(job, notes) if needs_data else request.recipe
    if needs_data and not runnable:
        _require_data(job)
    job = _planned(job, recipe, notes)
    if settings.has_budget:
        budget = make_budget(request, list(job.targets), common_capabilities(request.formats))
        job = replace(job, budget=budget)
    return job


def _is_convertible(files: ModelFiles, catalog: Catalog) -> bool:
    declared = files.config.get("quantization_config")
    if not isinstance(declared, dict):
        return False
    method = declared.get("quant_method")
    packers = [p for p in catalog.working("packer") if p.manifest.quant_method == method]
    try:
        return Plugins(packers[:1]).call("read_config", document=declared) is not None
    except RecipeError:
        return False


def with_allocation(job: Job, rules: Sequence[Rule]) -> Job:
    """The job planned again, with an allocator's rules in front of the user's."""
    assert job.budget
    recipe = job.plan.recipe
    chosen = _planned(job, recipe.model_copy(update={"rules": (*rules, *recipe.rules)}), [])
    for before, after in zip(job.targets, chosen.targets, strict=True):
        for old, new in zip(before.plan.runtimes, after.plan.runtimes, strict=True):
            if new.refusal and not old.refusal and new.name in job.budget.runtimes:
                raise RecipeError(f"{new.name} would refuse the chosen schemes: {new.refusal}.")
    return chosen


def _planned(job: Job, recipe: Recipe, notes: list[str]) -> Job:
    request, model = job.request, job.model
    plan = Plan(
        model=model.files.name,
        source_folder=model.files.folder,
        recipe=recipe,
        layout=model.layout,
        layers=[],
        limits=job.limits,
        device=job.world.device,
        notes=notes,
    )
    assign_schemes(plan, common_capabilities(request.formats))
    grouped = any(scheme.group_size != -1 for scheme in plan.schemes)
    options = request.algorithm.options(request.options)
    plan.regroups = grouped and request.algorithm.manifest.regroups(options)
    job = replace(job, targets=make_targets(plan, model, request.packers, job.plugins, job.catalog))
    streams = max(job.streams, request.settings.has_budget)
    job.plan.peak_memory = memory.estimate_peak(
        job.plan, model, job.units, job.plugins, streams, job.stored_bytes, job.memory
    )
    return job


def _require_data(job: Job) -> None:
    data = job.request.data
    if data.is_named:  # rows given in Python may be an iterator, which reading would use up
        next(read_rows(data, job.plugins), None)


def _size_calibration(job: Job, notes: list[str]) -> Recipe:
    settings, recipe = job.request.settings, job.request.recipe
    sizes = dict(_CALIBRATION_ON_CPU if job.world.device.type == "cpu" else _CALIBRATION_ON_GPU)
    sizes["nsamples"] = int(sizes["nsamples"] * _EFFORT_SAMPLES[settings.effort or "standard"])
    sizes |= {name: value for name in sizes if (value := getattr(recipe, name))}
    if sizes["seqlen"] > (longest := job.model.longest_sequence):
        if settings.seqlen:
            raise RecipeError(f"--seqlen {sizes['seqlen']} is over the model's limit of {longest}.")
        if recipe.seqlen:
            notes.append(f"The recipe's seqlen is cut to the model's limit of {longest}.")
        sizes["seqlen"] = longest
    if (count := job.world.size) > 1:
        each = math.ceil(sizes["batch_size"] / count)
        notes.append(f"{count} processes share the samples, each with {each} of every batch.")
    return recipe.model_copy(update=sizes)


def _remarks(job: Job) -> list[str]:
    model, layout = job.model, job.model.layout
    used = {(plugin.kind, plugin.name) for plugin in job.plugins.selected}
    notes = [
        f"The {p} from {p.distribution} is left out: {p.fault}."
        for p in job.catalog.plugins
        if p.fault and (p.kind == "listener" or (p.kind, p.name) in used)
    ]
    notes += file_notes(model.files, job.catalog)
    described = {spec.weight.parameter for spec in layout.layers.values()}
    in_blocks = [name for block in layout.blocks for name in model.contents[block]]
    sizes = {name: model.conversion.state[name].numel() for name in in_blocks}
    unknown = [name for name in sorted(sizes, key=lambda n: -sizes[n]) if name not in described]
    share = sum(sizes[name] for name in unknown) / sum(sizes.values())
    if share > 0.1:
        notes.append(
            f"{share:.0%} of the blocks' weights stay in float, because no installed adapter "
            f"describes them as layers: {some(unknown, 2)}."
        )
    return notes
