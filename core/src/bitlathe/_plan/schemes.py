"""Give every layer a scheme, or a reason to stay in float."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from bitlathe._recipe.patterns import LayerIndex
from bitlathe._text import some
from bitlathe.contracts import LayerSpec, Plan, PlannedLayer, Rule, Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import Capabilities

_AUTOMATIC_GROUP_SIZES = (128, 64, 32)
_UNDECIDED = 0


def assign_schemes(plan: Plan, capabilities: Capabilities) -> None:
    """Fill in `plan.layers`, and the recipe's group size if it is open."""
    deciding, targeted = _apply_rules(plan)
    plan.layers = [
        _decide(plan, spec, deciding.get(spec), spec in targeted)
        for spec in plan.layout.layers.values()
    ]
    sizes = [s for s in _AUTOMATIC_GROUP_SIZES if s in (capabilities.group_sizes or [s])]
    _keep_odd_shapes_in_float(plan, capabilities, min(sizes, default=1))
    if not plan.quantized:
        reasons = list(dict.fromkeys(layer.reason for layer in plan.layers))
        raise RecipeError(f"The recipe leaves nothing to quantize ({some(reasons)}).")
    if plan.recipe.group_size is None:
        widths = {spec.shape[1] for spec, s in plan.quantized if s.group_size == _UNDECIDED}
        size = next((s for s in sizes if all(width % s == 0 for width in widths)), -1)
        plan.recipe = plan.recipe.model_copy(update={"group_size": size})
        plan.layers = [
            replace(layer, scheme=replace(layer.scheme, group_size=size))
            if layer.scheme and layer.scheme.group_size == _UNDECIDED
            else layer
            for layer in plan.layers
        ]


def declare_schemes(plan: Plan, packed: Collection[LayerSpec]) -> None:
    """Fill in `plan.layers` as a finished checkpoint's config declares them, refusing nothing."""
    deciding, _ = _apply_rules(plan)
    for spec in plan.layout.layers.values():
        # Readers know nothing of our reasons to spare a layer: a rule that reaches one holds.
        reached = spec in deciding and spec.kind == "Linear" and spec.name != plan.layout.head
        bare = replace(spec, float_reason=None) if reached or spec in packed else spec
        layer = _decide(plan, bare, deciding.get(spec), False)
        plan.layers.append(replace(layer, spec=spec))


def _apply_rules(plan: Plan) -> tuple[dict[LayerSpec, Rule], set[LayerSpec]]:
    """Each layer's first matching rule, and the protected layers that a rule singles out."""
    index = LayerIndex(plan.layout)
    # Naming the embeddings, or a matrix that is only copied, is no mistake.
    modules = {*dict(plan.layout.model.named_modules()), *plan.layout.unloaded}
    deciding: dict[LayerSpec, Rule] = {}
    targeted: set[LayerSpec] = set()
    idle = []
    for rule in plan.recipe.rules:
        found = index.find(rule)
        plan.matches.append((rule, len(found)))
        if not found and rule.match == "segments":
            near = index.suggest(rule.pattern)
            raise RecipeError(
                f"The pattern '{rule.pattern}' matches no layer. "
                + (f"Did you mean '{near}'?" if near else "Patterns match whole name segments.")
            )
        if not found and rule.pattern not in modules:
            idle.append(rule.pattern)
        fresh = [spec for spec in found if spec not in deciding]
        deciding |= dict.fromkeys(fresh, rule)
        if rule.quantize and all(spec.float_reason for spec in found):
            targeted.update(fresh)
    if idle:
        plan.notes.append(f"{len(idle)} of the recipe's entries match no layer: {some(idle)}.")
    return deciding, targeted


def _decide(plan: Plan, spec: LayerSpec, rule: Rule | None, targeted: bool) -> PlannedLayer:
    recipe, is_head = plan.recipe, spec.name == plan.layout.head
    if rule and not rule.quantize:
        return PlannedLayer(spec, None, spec.float_reason or _cite(rule))
    if spec.float_reason:
        if (targeted and not spec.block) or (is_head and recipe.lm_head):
            raise RecipeError(f"{spec.name} cannot be quantized: it is {spec.float_reason}.")
        if not targeted:
            return PlannedLayer(spec, None, spec.float_reason)
    elif is_head and not (rule or recipe.lm_head):
        return PlannedLayer(spec, None, "the output layer (--lm-head quantizes it)")
    elif not (rule or is_head or recipe.quantize_unmatched):
        return PlannedLayer(spec, None, "not among the recipe's targets")
    own = rule or Rule(pattern="*")
    scheme = Scheme(
        own.bits or recipe.bits,
        own.group_size or recipe.group_size or _UNDECIDED,
        recipe.symmetric if own.symmetric is None else own.symmetric,
    )
    return PlannedLayer(spec, scheme, _cite(rule) if rule else "the base scheme", rule)


def _cite(rule: Rule) -> str:
    return f"matches '{rule.pattern}'" if rule.match == "segments" else "by the recipe"


def _keep_odd_shapes_in_float(plan: Plan, capabilities: Capabilities, smallest_group: int) -> None:
    rows, columns = capabilities.shape_multiples
    misfits: dict[str, str] = {}
    for spec, scheme in plan.quantized:
        if spec.shape[0] % rows or spec.shape[1] % columns:
            reason = f"{plan.recipe.format} needs shapes in multiples of {rows} x {columns}"
        elif scheme.group_size == _UNDECIDED and spec.shape[1] % smallest_group:
            reason = f"no usual group size divides the width {spec.shape[1]}"
        else:
            continue
        # Runtimes refuse a fused set that is half quantized, so the whole set stays.
        misfits[spec.fused_into or spec.name] = reason
    kept, spared = defaultdict(list), []
    for position, layer in enumerate(plan.layers):
        why = misfits.get(layer.spec.fused_into or layer.spec.name)
        if why and layer.scheme:
            plan.layers[position] = PlannedLayer(layer.spec, None, why)
            kept[why].append(f"{layer.spec.name} {list(layer.spec.shape)}")
            if not (layer.spec.shape[0] % rows or layer.spec.shape[1] % columns):
                spared.append(Rule(pattern=layer.spec.name, match="name", quantize=False))
    # Once the group size is settled, only a rule keeps the layers that it misfits out of a rerun.
    plan.recipe = plan.recipe.model_copy(update={"rules": (*spared, *plan.recipe.rules)})
    plan.notes += [f"Left in float, as {why}: {some(names)}." for why, names in kept.items()]
