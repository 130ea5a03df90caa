"""Resolve a request against a model. `plan` prints the result, and `quantize` runs it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bitlathe._engine.device import choose_device
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import Source
from bitlathe._plan import checks, memory
from bitlathe._plan.contents import Contents, list_contents
from bitlathe._plan.schemes import assign_schemes
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.merge import Request, make_request
from bitlathe._text import some
from bitlathe.contracts import GridLimits, Plan
from bitlathe.errors import ModelError, RecipeError
from bitlathe.manifest import Capabilities

_CALIBRATION_ON_CPU = {"nsamples": 32, "seqlen": 512, "batch_size": 1}
_CALIBRATION_ON_GPU = {"nsamples": 128, "seqlen": 2048, "batch_size": 8}
_EFFORT_SAMPLES = {"quick": 0.25, "standard": 1, "best": 2}


@dataclass(frozen=True)
class Job:
    request: Request
    plan: Plan
    model: Model
    plugins: Plugins
    config: dict[str, Any]
    """The output's `quantization_config`."""
    units: dict[str | None, Contents]
    streams: int
    """How many copies of the calibration data go through the model: quantized, then float."""
    budget: int


def prepare_job(
    name: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    listeners: Sequence[object] = (),
    *,
    runnable: bool,
) -> Job:
    catalog = Catalog()
    request = make_request(keywords, catalog)
    settings, recipe, algorithm = request.settings, request.recipe, request.algorithm.manifest
    device = choose_device(settings.device)
    plugins = Plugins(request.selected, recipe.options, listeners)
    streams = ("none", "inputs", "reference").index(algorithm.calibration)

    revision = settings.revision
    if request.repeats and request.repeats.source == str(name) and not os.path.exists(name):
        revision = revision or request.repeats.revision
    source = Source(ModelFiles(name, revision))
    skeleton = build_skeleton(
        source.files, settings.trust_remote_code, runnable=runnable and streams > 0
    )
    model = Model(source, skeleton, plugins)
    if faults := model.faults():
        raise ModelError(
            f"The weights of {source.files.name} do not fit its config ({some(faults)}): "
            "download or copy the model again."
        )

    capabilities = request.packer.manifest.capabilities
    own_options = {name: recipe.options[name] for name in algorithm.options.model_fields}
    plan = Plan(
        model=source.files.name,
        recipe=recipe,
        layout=model.layout,
        layers=[],
        limits=grid_limits(capabilities, model.dtype, recipe.signed_scales),
        device=device,
        notes=list(request.notes),
    )
    plan.notes += [
        f"The {p} is left out: {p.fault}." for p in catalog.of_kind("listener") if p.fault
    ]
    assign_schemes(plan, capabilities)
    grouped = any(scheme.group_size != -1 for _, scheme in plan.quantized)
    plan.regroups = grouped and algorithm.regroups(algorithm.options.parse(own_options, "Option"))
    checks.require_format_fits(plan, request.packer, catalog)
    if streams:
        _size_calibration(plan, request, model)

    config = plugins.call("write_config", plan=plan)
    plan.runtimes = plugins.call("check_runtimes", plan=plan, config=config) or []
    plan.problems = checks.find_problems(plan)
    plan.tensor_parallel_sizes = checks.tensor_parallel_sizes(plan)
    units = list_contents(plan, model, plugins, config)
    _measure(plan, model, units)
    budget = memory.default_budget() if settings.max_memory is None else int(settings.max_memory)
    plan.peak_memory = memory.estimate_peak(plan, model, units, plugins, streams, budget)
    return Job(request, plan, model, plugins, config, units, streams, budget)


def grid_limits(capabilities: Capabilities, model_dtype: torch.dtype, signed: bool) -> GridLimits:
    name = capabilities.scale_dtype
    dtype = model_dtype if name == "model" else getattr(torch, name)
    return GridLimits(dtype, signed and capabilities.signed_scales, capabilities.lowest_zero)


def _size_calibration(plan: Plan, request: Request, model: Model) -> None:
    sizes = dict(_CALIBRATION_ON_CPU if plan.device.type == "cpu" else _CALIBRATION_ON_GPU)
    sizes["nsamples"] = int(
        sizes["nsamples"] * _EFFORT_SAMPLES[request.settings.effort or "standard"]
    )
    sizes |= {name: value for name in sizes if (value := getattr(plan.recipe, name))}
    longest = getattr(model.text_config, "max_position_embeddings", None) or math.inf
    if sizes["seqlen"] > longest:
        if request.settings.seqlen:
            raise RecipeError(f"--seqlen {sizes['seqlen']} is over the model's limit of {longest}.")
        if plan.recipe.seqlen:
            plan.notes.append(f"The recipe's seqlen is cut to the model's limit of {longest}.")
        sizes["seqlen"] = int(longest)
    plan.recipe = plan.recipe.model_copy(update=sizes)


def _measure(plan: Plan, model: Model, units: Mapping[str | None, Contents]) -> None:
    packed = [layer for contents in units.values() for layer in contents.packed]
    weights = sum(layer.spec.size for layer in packed)
    plan.source_bytes = sum(spec.nbytes for spec in model.files.tensors.values())
    plan.output_bytes = sum(
        t.nbytes for contents in units.values() for t in contents.tensors.values()
    )
    plan.bits_per_weight = 8 * sum(t.nbytes for p in packed for t in p.tensors.values()) / weights
    plan.quantized_share = weights / sum(math.prod(t.shape) for t in model.source.tensors.values())

    described = {spec.weight.parameter for spec in plan.layout.layers.values()}
    in_blocks = [name for block in plan.layout.blocks for name in model.contents[block]]
    sizes = {name: model.conversion.state[name].numel() for name in in_blocks}
    unknown = [name for name in sorted(sizes, key=lambda n: -sizes[n]) if name not in described]
    share = sum(sizes[name] for name in unknown) / sum(sizes.values())
    if share > 0.1:
        plan.notes.append(
            f"{share:.0%} of the blocks' weights stay in float, because no installed adapter "
            f"describes them as layers: {some(unknown, 2)}."
        )
