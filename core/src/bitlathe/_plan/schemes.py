"""Give every layer a scheme, or a reason to stay in float."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from bitlathe._recipe.patterns import LayerIndex
from bitlathe._support.text import some
from bitlathe.contracts import LayerSpec, Layout, Plan, PlannedLayer, Recipe, Rule, Scheme
from bitlathe.contracts._recipe import scheme_fields
from bitlathe.errors import RecipeError
from bitlathe.manifest import INTEGERS, WHOLE_ROW, Capabilities

GROUP_SIZES = (32, 64, 128)
"""The usual ones. With no size given, the largest that fits is taken."""
_UNDECIDED = 0


@dataclass
class _Matching:
    """What a recipe's rules match."""

    deciding: dict[LayerSpec, Rule] = field(default_factory=dict)
    """Each layer's first matching rule."""
    singled_out: set[LayerSpec] = field(default_factory=set)
    """Layers that should stay in float, and that a rule is there to quantize."""
    counts: list[tuple[Rule, int]] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)


def assign_schemes(draft: Plan, capabilities: Capabilities) -> Plan:
    """The plan with its layers, and with the recipe's group size if that was open."""
    matching = _match(draft.recipe, draft.layout)
    layers = [
        _decide(draft, spec, matching.deciding.get(spec), spec in matching.singled_out)
        for spec in draft.layout.layers.values()
    ]
    notes = list(draft.notes)
    if idle := matching.idle:
        notes.append(f"{len(idle)} of the recipe's entries match no layer: {some(idle)}.")
    plan = replace(draft, layers=layers, matches=matching.counts, notes=notes)

    plan = _keep_odd_shapes_in_float(plan, capabilities)
    if not (plan.quantized or plan.recipe.kv_cache):
        reasons = list(dict.fromkeys(layer.reason for layer in plan.layers))
        advice = "" if plan.recipe.rules else " Give the weights a --scheme."
        raise RecipeError(f"The recipe leaves nothing to quantize ({some(reasons)}).{advice}")
    return _settle_group_sizes(plan, capabilities)


def declare_schemes(draft: Plan, packed: Collection[LayerSpec]) -> Plan:
    """The plan with its layers as a finished checkpoint's config declares them."""
    deciding, layers = _match(draft.recipe, draft.layout).deciding, []
    for spec in draft.layout.layers.values():
        # Readers know nothing of our reasons to spare a layer: a rule that reaches one holds.
        reached = spec in deciding and spec.kind == "Linear" and spec.name != draft.layout.head
        bare = replace(spec, float_reason=None) if reached or spec in packed else spec
        layers.append(replace(_decide(draft, bare, deciding.get(spec), False), spec=spec))
    return replace(draft, layers=layers)


def _match(recipe: Recipe, layout: Layout) -> _Matching:
    index, matching = LayerIndex(layout), _Matching()
    # Naming the embeddings, or a matrix that is only copied, is no mistake.
    modules = {*dict(layout.model.named_modules()), *layout.unloaded}
    for rule in recipe.rules:
        found = index.find(rule)
        matching.counts.append((rule, len(found)))
        if not found and rule.match == "segments":
            near = index.suggest(rule.pattern)
            hint = f"Did you mean '{near}'?" if near else "Patterns match whole name segments."
            raise RecipeError(f"The pattern '{rule.pattern}' matches no layer. {hint}")
        if not found and rule.pattern not in modules:
            matching.idle.append(rule.pattern)
        fresh = [spec for spec in found if spec not in matching.deciding]
        matching.deciding |= dict.fromkeys(fresh, rule)
        if rule.quantize and all(spec.float_reason for spec in found):
            matching.singled_out.update(fresh)
    return matching


def _decide(plan: Plan, spec: LayerSpec, rule: Rule | None, singled_out: bool) -> PlannedLayer:
    recipe, is_head = plan.recipe, spec.name == plan.layout.head
    if rule and not rule.quantize:
        return PlannedLayer(spec, None, spec.float_reason or _cite(rule))
    if spec.float_reason:
        if (singled_out and not spec.block) or (is_head and recipe.lm_head):
            raise RecipeError(f"{spec.name} cannot be quantized: it is {spec.float_reason}.")
        if not singled_out:
            return PlannedLayer(spec, None, spec.float_reason)
    elif is_head and not (rule or recipe.lm_head):
        return PlannedLayer(spec, None, "the output layer (--lm-head quantizes it)")
    elif not (rule or is_head or recipe.quantize_unmatched):
        return PlannedLayer(spec, None, "not among the recipe's targets")
    defaults = {"group_size": _UNDECIDED, "number_type": INTEGERS.name, "inputs": None}
    base: dict[str, Any] = defaults | scheme_fields(recipe)
    own = scheme_fields(rule)
    if any(own.get(name, base[name]) != base[name] for name in ("number_type", "inputs")):
        base["group_size"] = _UNDECIDED  # the recipe's was chosen for another kind of scheme
    given = base | own
    return PlannedLayer(spec, Scheme(**given), _cite(rule) if rule else "the base scheme", rule)


def _cite(rule: Rule) -> str:
    return f"matches '{rule.pattern}'" if rule.match == "segments" else "by the recipe"


def _usual_sizes(number_type: str, capabilities: Capabilities) -> list[int]:
    own = capabilities.narrowed_to(number_type) or capabilities
    offered = [size for size in own.group_sizes or GROUP_SIZES if size != WHOLE_ROW]
    return [size for size in offered if size in GROUP_SIZES] or offered


def _keep_odd_shapes_in_float(plan: Plan, capabilities: Capabilities) -> Plan:
    kinds = {scheme.number_type for scheme in plan.schemes}
    smallest = {kind: min(_usual_sizes(kind, capabilities), default=1) for kind in kinds}
    rows, columns = capabilities.shape_multiples
    misfits: dict[str, str] = {}
    for spec, scheme in plan.quantized:
        # Runtimes refuse a fused set that is half quantized, so the whole set stays.
        fused_set = spec.fused_into or spec.name
        if not capabilities.fits(spec.shape):
            needed = f"shapes in multiples of {rows} x {columns}"
            misfits[fused_set] = f"{plan.recipe.format} needs {needed}"
        elif scheme.group_size == _UNDECIDED and spec.shape[1] % smallest[scheme.number_type]:
            misfits[fused_set] = f"no usual group size divides the width {spec.shape[1]}"

    layers, kept, rules = [], defaultdict(list), []
    for layer in plan.layers:
        spec = layer.spec
        why = misfits.get(spec.fused_into or spec.name)
        if not (why and layer.scheme):
            layers.append(layer)
            continue
        layers.append(PlannedLayer(spec, None, why))
        kept[why].append(f"{spec.name} {list(spec.shape)}")
        # Once the group size is settled, only a rule keeps such a layer out of a repeated run.
        if capabilities.fits(spec.shape):
            rules.append(Rule(pattern=spec.name, match="name", quantize=False))
    recipe = plan.recipe.model_copy(update={"rules": (*rules, *plan.recipe.rules)})
    notes = [f"Left in float, as {why}: {some(names)}." for why, names in kept.items()]
    return replace(plan, layers=layers, recipe=recipe, notes=[*plan.notes, *notes])


def _settle_group_sizes(plan: Plan, capabilities: Capabilities) -> Plan:
    """For each number type, the largest usual size that fits all its undecided layers."""
    widths = defaultdict(set)
    for spec, scheme in plan.quantized:
        if scheme.group_size == _UNDECIDED:
            widths[scheme.number_type].add(spec.shape[1])

    @cache
    def largest(kind: str) -> int:
        sizes = _usual_sizes(kind, capabilities)
        return max((n for n in sizes if all(w % n == 0 for w in widths[kind])), default=WHOLE_ROW)

    layers = []
    for layer in plan.layers:
        if (own := layer.scheme) and own.group_size == _UNDECIDED:
            layer = replace(layer, scheme=replace(own, group_size=largest(own.number_type)))
        layers.append(layer)
    size = plan.recipe.group_size or largest(plan.recipe.number_type or INTEGERS.name)
    return replace(plan, layers=layers, recipe=plan.recipe.model_copy(update={"group_size": size}))
