"""Resolve a request against a model. `plan` prints the result, and `quantize` runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich import filesize

from bitlathe import hooks
from bitlathe._model.model import Model
from bitlathe._plan import memory
from bitlathe._plan.blocks import BlockPlan, plan_blocks
from bitlathe._plan.budget import Budget, make_budget
from bitlathe._plan.calibration import size_calibration
from bitlathe._plan.checks import (
    able_formats,
    require_one_method_per_scale,
    require_understood,
    tokenizer_problems,
)
from bitlathe._plan.contents import file_notes
from bitlathe._plan.device_memory import DeviceUse, fit_device
from bitlathe._plan.link_rules import LinkFilter, resolve_link_rules, unmatched_notes
from bitlathe._plan.memory import MEASURED_SEQUENCES, Resources
from bitlathe._plan.scale_range import ScaleRange
from bitlathe._plan.schemes import assign_schemes
from bitlathe._plan.target import Target, common_capabilities, grid_limits, make_targets
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.request import Request
from bitlathe._support.text import some
from bitlathe.contracts import Plan, Recipe, Rule
from bitlathe.errors import RecipeError
from bitlathe.manifest import WHOLE_ROW


@dataclass(frozen=True)
class Schedule:
    targets: Sequence[Target]
    """One for each format."""
    blocks: Sequence[BlockPlan]
    scale_range: ScaleRange
    streams: int
    spilled_bytes: int
    """The activations that will not fit in memory, and what else waits on disk."""
    device_use: DeviceUse
    budget: Budget | None = None

    @property
    def plan(self) -> Plan:
        return self.targets[0].plan


def make_schedule(
    request: Request, model: Model, plugins: Plugins, resources: Resources
) -> Schedule:
    if model.layout.task:
        _require_no_next_token(request, plugins)
        request = request.for_task(model.layout.task)
    recipe, notes = request.recipe, [*request.notes, *_remarks(request, model, plugins)]
    if request.needs_data:
        recipe, sizing = size_calibration(request, model, resources)
        notes += sizing
    schedule = _schedule(recipe, notes, request, model, plugins, resources)
    first, *others = schedule.targets
    budget = None
    if request.settings.has_budget:
        budget = make_budget(request, list(schedule.targets), common_capabilities(request.formats))
        first = budget.preview
    first = first.with_plan(problems=[*tokenizer_problems(model), *first.plan.problems])
    return replace(schedule, targets=[first, *others], budget=budget)


def with_allocation(
    before: Schedule,
    rules: Sequence[Rule],
    request: Request,
    model: Model,
    plugins: Plugins,
    resources: Resources,
) -> Schedule:
    """The schedule made again, with an allocator's rules in front of the user's."""
    assert before.budget
    recipe = before.plan.recipe.model_copy(update={"rules": (*rules, *before.plan.recipe.rules)})
    after = _schedule(recipe, [], request, model, plugins, resources)
    for old_target, new_target in zip(before.targets, after.targets, strict=True):
        for old, new in zip(old_target.plan.runtimes, new_target.plan.runtimes, strict=True):
            if new.refusal and not old.refusal and new.name in before.budget.runtimes:
                raise RecipeError(f"{new.name} would refuse the chosen schemes: {new.refusal}.")
    return after


def _schedule(
    recipe: Recipe,
    notes: list[str],
    request: Request,
    model: Model,
    plugins: Plugins,
    resources: Resources,
) -> Schedule:
    limits = grid_limits(request.formats, model.dtype, recipe.signed_scales)
    capabilities = common_capabilities(request.formats)
    draft = Plan(
        model=model.files.name,
        source_folder=model.files.folder,
        recipe=recipe,
        layout=model.layout,
        layers=[],
        limits=limits,
        device=resources.device,
        notes=notes,
        fuses=capabilities.fuses,
    )
    plan = assign_schemes(draft, capabilities)
    mixed = plugins.call(hooks.bitlathe_mix_layers, plan=plan)
    plan = replace(plan, layers=mixed or plan.layers)
    if any(scheme.group_size != WHOLE_ROW for scheme in plan.schemes):
        plan = replace(plan, regroups=request.regroups)
    link_filters = [resolve_link_rules(step, model.layout) for step in recipe.steps]
    plan = replace(plan, notes=[*plan.notes, *_step_notes(plan, link_filters, plugins)])
    first, *others = make_targets(plan, model, request.packers, plugins, request.catalog)
    if unshared := {s.number_type for s in plan.schemes} - {k.name for k in limits.number_types}:
        raise RecipeError(f"The formats mean different things by the number type {min(unshared)}.")
    require_one_method_per_scale(plan)
    require_understood(plan, request.grid_plugins, request.catalog)
    blocks = plan_blocks(first, limits, link_filters)

    walks_back = request.settings.has_budget or request.weighs_outputs
    measured = max(MEASURED_SEQUENCES, resources.processes) if walks_back else 0
    stored = memory.stored_bytes(recipe, model, request.streams, measured) // resources.processes
    streams = max(request.streams, request.needs_data)
    peak = memory.estimate_peak(recipe, model, blocks, plugins, streams, stored, resources.memory)
    may_shrink = request.recipe.batch_size is None
    use = fit_device(recipe, model, blocks, plugins, streams, stored, resources, may_shrink)
    on_disk = memory.output_hessian_bytes(blocks) if request.weighs_outputs else 0
    device_peak = use.peak
    if plugins.steps_with(hooks.bitlathe_tune_model):
        on_disk += memory.unpacked_bytes(model, blocks)
    if walks_back or plugins.steps_with(hooks.bitlathe_tune_model):
        at_head = memory.head_gradient_bytes(recipe, model)
        if resources.device.type == "cpu":
            peak = max(peak, memory.with_libraries(at_head))
        else:
            device_peak = max(device_peak, at_head)
    notes = [*first.plan.notes, *_device_notes(recipe, replace(use, peak=device_peak), resources)]
    formats = able_formats(plan, request.catalog)
    alternatives = {name: grid_limits([able], model.dtype) for name, able in formats.items()}
    return Schedule(
        targets=[
            first.with_plan(peak_memory=peak, peak_device_memory=device_peak, notes=notes),
            *others,
        ],
        blocks=blocks,
        scale_range=ScaleRange(plan, alternatives, request.settings.force),
        streams=request.streams,
        spilled_bytes=on_disk + max(stored - resources.memory - use.room, 0),
        device_use=use,
    )


def _require_no_next_token(request: Request, plugins: Plugins) -> None:
    needs = {
        "A size budget": request.settings.has_budget,
        "Weighing the layers' outputs, as --effort best does,": request.weighs_outputs,
        "A step that tunes the whole model": plugins.steps_with(hooks.bitlathe_tune_model),
        "A quantized KV cache": request.recipe.kv_cache,
    }
    for what, is_asked in needs.items():
        if is_asked:
            raise RecipeError(f"{what} needs a decoder-only language model: leave it out.")


def _device_notes(recipe: Recipe, use: DeviceUse, resources: Resources) -> list[str]:
    notes = []
    if use.batch_size * resources.processes < (recipe.batch_size or 0):
        notes.append(f"To fit {resources.device}, a batch has {use.batch_size} sequences.")
    if use.peak > resources.device_memory:
        free = filesize.decimal(resources.device_memory)
        notes.append(
            f"The run is likely to need more than the {free} that are free on "
            f"{resources.device}: lower --seqlen, or use --algo rtn or a larger card."
        )
    return notes


def _step_notes(plan: Plan, link_filters: Sequence[LinkFilter], plugins: Plugins) -> list[str]:
    notes = []
    for step, resolved in zip(plan.recipe.steps, link_filters, strict=True):
        notes += unmatched_notes(step, resolved)
    for each in plugins.steps_with(hooks.bitlathe_remark):
        remarks = each.call(hooks.bitlathe_remark, plan=plan)
        notes += remarks or []
    return notes


def _remarks(request: Request, model: Model, plugins: Plugins) -> list[str]:
    used = {(plugin.kind, plugin.name) for plugin in plugins.selected}
    notes = [
        f"The {plugin} from {plugin.distribution} is left out: {plugin.fault}."
        for plugin in request.catalog.plugins
        if plugin.fault and (plugin.kind == "listener" or (plugin.kind, plugin.name) in used)
    ]
    notes += file_notes(model.files, request.catalog)
    if model.is_untied:
        head = model.count(model.layout.head) * model.dtype.itemsize
        notes.append(
            "A step unties the output layer from the embeddings. That makes the file "
            f"{filesize.decimal(head)} larger, or less if that layer is quantized (--lm-head)."
        )
    described = {spec.weight.parameter for spec in model.layout.layers.values()}
    in_blocks = [name for block in model.layout.blocks for name in model.contents[block]]
    sizes = {name: model.conversion.state[name].numel() for name in in_blocks}
    unknown = [name for name in sorted(sizes, key=lambda n: -sizes[n]) if name not in described]
    share = sum(sizes[name] for name in unknown) / sum(sizes.values())
    if share > 0.1:
        notes.append(
            f"{share:.0%} of the blocks' weights stay in float, because no installed adapter "
            f"describes them as layers: {some(unknown, 2)}."
        )
    return notes
