"""Give every layer a scheme, or a reason to stay in float."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from bitlathe._plan.tables import (
    packs_tables,
    require_fit_for_embeddings,
    table_recipe,
    with_embeddings,
)
from bitlathe._recipe.patterns import LayerIndex
from bitlathe._support.text import some
from bitlathe.contracts import LayerSpec, Layout, Plan, PlannedLayer, Recipe, Rule, Scheme
from bitlathe.contracts._recipe import scheme_fields
from bitlathe.errors import RecipeError
from bitlathe.manifest import FLOAT_BITS, INTEGERS, WHOLE_ROW, Capabilities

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
    recipe, layout = draft.recipe, draft.layout
    matching = _match(recipe, with_embeddings(layout))
    tables = _decide_tables(recipe, layout, matching, capabilities)
    if layout.embeddings in tables:
        layout = with_embeddings(layout)
    layers = [
        tables.get(spec) or _decide(recipe, layout, spec, matching)
        for spec in layout.layers.values()
    ]
    notes = list(draft.notes)
    if idle := matching.idle:
        notes.append(f"{len(idle)} of the recipe's entries match no layer: {some(idle)}.")
    plan = replace(draft, layout=layout, layers=layers, matches=matching.counts, notes=notes)

    plan = _keep_odd_shapes_in_float(plan, capabilities)
    if not (plan.quantized or recipe.kv_cache or recipe.mix):
        reasons = list(dict.fromkeys(layer.reason for layer in plan.layers))
        advice = "" if plan.recipe.rules else " Give the weights a --scheme."
        raise RecipeError(f"The recipe leaves nothing to quantize ({some(reasons)}).{advice}")
    return _settle_group_sizes(plan, capabilities)


def declare_schemes(
    draft: Plan, packed: Collection[LayerSpec], capabilities: Capabilities, lists_floats: bool
) -> Plan:
    """The plan with its layers as a finished checkpoint's config declares them."""
    recipe, layout, table = draft.recipe, draft.layout, draft.layout.embeddings
    deciding = _match(recipe, with_embeddings(layout)).deciding
    is_declared = table in deciding and deciding[table].quantize
    if table in packed or (is_declared and capabilities.embeddings != "float"):
        layout = with_embeddings(layout)
    if not lists_floats:
        recipe = recipe.model_copy(update={"lm_head": True})
    layers = []
    for spec in layout.layers.values():
        if not (lists_floats or spec in packed):
            layers.append(PlannedLayer(spec, None, "stored in float"))
            continue
        # Readers know nothing of our reasons to spare a layer: a rule that reaches one holds.
        reached = spec in deciding and spec.kind == "Linear" and spec.name != layout.head
        bare = replace(spec, float_reason=None) if reached or spec in packed else spec
        own = _Matching({bare: deciding[spec]} if spec in deciding else {})
        layers.append(replace(_decide(recipe, layout, bare, own), spec=spec))
    return replace(draft, layout=layout, layers=layers)


def _match(recipe: Recipe, layout: Layout) -> _Matching:
    index, matching = LayerIndex(layout), _Matching()
    # Naming a norm, a fused set, or a matrix that is only copied, is no mistake.
    modules = {*dict(layout.model.named_modules()), *layout.unloaded}
    sets = filter(None, (spec.fused_into for spec in layout.layers.values()))
    fused = tuple({f".{name.rpartition('.')[2]}" for name in sets})
    for rule in recipe.rules:
        found = index.find(rule)
        if rule.quantize and any(spec.block for spec in found):
            found = [spec for spec in found if spec is not layout.embeddings]  # unless singled out
        matching.counts.append((rule, len(found)))
        if not found and rule.match == "segments":
            near = index.suggest(rule.pattern)
            hint = f"Did you mean '{near}'?" if near else "Patterns match whole name segments."
            raise RecipeError(f"The pattern '{rule.pattern}' matches no layer. {hint}")
        if not (found or rule.pattern in modules or rule.pattern.endswith(fused)):
            matching.idle.append(rule.pattern)
        fresh = [spec for spec in found if spec not in matching.deciding]
        matching.deciding |= dict.fromkeys(fresh, rule)
        if rule.quantize and all(spec.float_reason for spec in found):
            matching.singled_out.update(fresh)
    return matching


def _decide_tables(
    recipe: Recipe, layout: Layout, matching: _Matching, capabilities: Capabilities
) -> dict[LayerSpec, PlannedLayer]:
    """The embeddings and the head, unless they are left to the usual rules."""
    table, head = layout.embeddings, layout.layers.get(layout.head or "")
    is_wanted = packs_tables(recipe, capabilities)
    if table is None:
        if recipe.embedding_bits and is_wanted:
            raise RecipeError("This model has no plain embeddings, so --embedding-bits is no use.")
        return {}
    base, decided = table_recipe(recipe, capabilities), {}
    rule, head_rule = matching.deciding.get(table), matching.deciding.get(head or table)
    if head and layout.is_tied and capabilities.embeddings != "float":
        # One weight has two names, and either may speak for it.
        is_spared = head_rule and not head_rule.quantize and not recipe.embedding_bits
        if not rule and (head in matching.singled_out or is_spared):
            rule = head_rule
        if recipe.lm_head and recipe.embedding_bits == FLOAT_BITS:
            raise RecipeError("The head is tied: give only one of --lm-head and --embedding-bits.")
        is_wanted = is_wanted or recipe.lm_head
        decided[head] = PlannedLayer(head, None, head.float_reason or "")
    elif head and is_wanted and not (head.float_reason or head_rule):
        decided[head] = PlannedLayer(head, _scheme(base, None), "the output layer")

    why_float = "--embedding-bits 16" if recipe.embedding_bits else "not among the recipe's targets"
    if rule.quantize if rule else is_wanted:
        if rule:
            require_fit_for_embeddings(rule, layout)
        reason = "the embeddings and the output layer" if layout.is_tied else "the embeddings"
        decided[table] = PlannedLayer(table, _scheme(base, rule), reason, rule)
    elif capabilities.embeddings == "packed":
        decided[table] = PlannedLayer(table, None, _cite(rule) if rule else why_float)
    return decided


def _decide(recipe: Recipe, layout: Layout, spec: LayerSpec, matching: _Matching) -> PlannedLayer:
    rule, is_head = matching.deciding.get(spec), spec.name == layout.head
    singled_out = spec in matching.singled_out
    if rule and not rule.quantize:
        return PlannedLayer(spec, None, spec.float_reason or _cite(rule))
    if spec.float_reason:
        if (singled_out and not spec.block) or (is_head and recipe.lm_head):
            way = " --embedding-bits quantizes both." if is_head and layout.is_tied else ""
            raise RecipeError(f"{spec.name} cannot be quantized: it is {spec.float_reason}.{way}")
        if not singled_out:
            return PlannedLayer(spec, None, spec.float_reason)
    elif is_head and not (rule or recipe.lm_head):
        return PlannedLayer(spec, None, "the output layer (--lm-head quantizes it)")
    elif not (rule or is_head or recipe.quantize_unmatched):
        return PlannedLayer(spec, None, "not among the recipe's targets")
    return PlannedLayer(
        spec, _scheme(recipe, rule), _cite(rule) if rule else "the base scheme", rule
    )


def _scheme(recipe: Recipe, rule: Rule | None) -> Scheme:
    defaults = {"group_size": _UNDECIDED, "number_type": INTEGERS.name, "inputs": None}
    base: dict[str, Any] = defaults | scheme_fields(recipe)
    own = scheme_fields(rule)
    if any(own.get(name, base[name]) != base[name] for name in ("number_type", "inputs")):
        base["group_size"] = _UNDECIDED  # the recipe's was chosen for another kind of scheme
    return Scheme(**base | own)


def _cite(rule: Rule) -> str:
    return f"matches '{rule.pattern}'" if rule.match == "segments" else "by the recipe"


def _usual_sizes(number_type: str, capabilities: Capabilities) -> list[int]:
    own = capabilities.narrowed_to(number_type) or capabilities
    offered = [size for size in own.group_sizes or GROUP_SIZES if size != WHOLE_ROW]
    usual = [size for size in offered if size in GROUP_SIZES and size <= own.usual_group_size]
    return usual or offered


def _keep_odd_shapes_in_float(plan: Plan, capabilities: Capabilities) -> Plan:
    kinds = {scheme.number_type for scheme in plan.schemes}
    smallest = {kind: min(_usual_sizes(kind, capabilities), default=1) for kind in kinds}
    rows, columns = capabilities.shape_multiples
    misfits: dict[str, str] = {}
    for spec, scheme in plan.quantized:
        # Runtimes refuse a fused set that is half quantized, so the whole set stays.
        fused_set = plan.fused_set(spec)
        if not capabilities.fits(spec.shape):
            needed = f"shapes in multiples of {rows} x {columns}"
            misfits[fused_set] = f"{plan.recipe.format} needs {needed}"
        elif scheme.group_size == _UNDECIDED and spec.shape[1] % smallest[scheme.number_type]:
            misfits[fused_set] = f"no usual group size divides the width {spec.shape[1]}"

    layers, kept, rules = [], defaultdict(list), []
    for layer in plan.layers:
        spec = layer.spec
        why = misfits.get(plan.fused_set(spec))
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
