"""Turn a size budget into the choices that an allocator may make, and its answer into rules."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache

from bitlathe._plan.schemes import GROUP_SIZES
from bitlathe._plan.target import Target, ask_packer
from bitlathe._recipe.request import Request
from bitlathe._recipe.settings import DEFAULT_RUNTIMES
from bitlathe.contracts import Choice, Plan, PlannedLayer, Rule, Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import WHOLE_ROW, Capabilities

_OFFERED_SIZES = (*GROUP_SIZES, WHOLE_ROW)
# More than a tensor's entry in a file's header and index takes.
_HEADER_BYTES = 200

Layers = list[PlannedLayer]


@dataclass(frozen=True)
class Budget:
    choices: list[Choice]
    size: int
    """The bytes that the choices may take together."""
    runtimes: set[str]
    """Those that must load the result."""
    text: str
    """What decides the allocation, to tell whether a stored one still holds."""
    preview: Target
    """The first target, with the sizes that the budget allows."""


def make_budget(request: Request, targets: list[Target], capabilities: Capabilities) -> Budget:
    settings, target, plan = request.settings, targets[0], targets[0].plan
    offers = _Offers(request, targets, capabilities)
    choices = offers.choices()
    if all(len(choice.sizes) == 1 for choice in choices):
        raise RecipeError(
            "The rules, the format and its runtimes leave a budget nothing to choose."
        )

    weights = sum(layer.spec.size for layer in target.packed)
    sizes = {p.spec.name: sum(t.nbytes for t in p.tensors.values()) for p in target.packed}
    fixed = sum(sizes.values()) - sum(sizes[name] for c in choices for name in c.layers)
    least, most = (fixed + sum(end(c.sizes.values()) for c in choices) for end in (min, max))
    rest = plan.output_bytes - sum(sizes.values())
    headers = _HEADER_BYTES * len(target.tensors)
    if settings.target_bits is not None:
        allowed, text = int(settings.target_bits * weights / 8), f"{settings.target_bits:g} bits"
    else:
        assert settings.target_size is not None
        allowed, text = settings.target_size - rest - headers, f"{settings.target_size} bytes"
    if allowed < least:
        raise RecipeError(
            f"No schemes fit a budget of {text}. The smallest possible is --target-bits "
            f"{math.ceil(800 * least / weights) / 100:g}, or --target-size "
            f"{math.ceil((least + rest + headers) / 1e4) / 100:.2f}MB."
        )
    used = min(allowed, most)
    note = (
        f"The run measures the model first, then replaces the schemes of {len(choices)} sets of "
        f"layers to fit the budget, among those that load in {', '.join(sorted(offers.runtimes))}."
    )
    preview = target.with_plan(
        output_bytes=rest + used, bits_per_weight=8 * used / weights, notes=[*plan.notes, note]
    )
    allocator = next(plugin for plugin in request.helpers if plugin.kind == "allocator")
    text += (
        f" for {sorted(offers.runtimes)} by {allocator.name}({allocator.options(request.options)})"
    )
    return Budget(choices, allowed - fixed, offers.runtimes, text, preview)


def as_rules(plan: Plan, choices: Sequence[Choice], schemes: Sequence[Scheme]) -> list[Rule]:
    rules = {}
    methods = {layer.spec: layer.method for layer in plan.layers}
    for choice, scheme in zip(choices, schemes, strict=True):
        for spec in (plan.layout.layers[name] for name in choice.layers):
            pattern, match = spec.name, "name"
            if spec.is_expert and plan.fuses:
                pattern, match = rf"^{re.escape(plan.fused_set(spec))}\.", "regex"
            elif spec.is_expert:
                pattern, match = plan.fused_set(spec), "segments"
            fields = {"pattern": pattern, "match": match, **asdict(scheme)}
            fields["method"] = methods[spec]
            if plan.recipe.activations and not scheme.inputs:
                fields["inputs"] = "float"
            rules[pattern] = Rule.parse(fields, "")
    return list(rules.values())


class _Offers:
    """Finds what runtimes load by asking the packers about plans with one scheme changed."""

    def __init__(self, request: Request, targets: list[Target], capabilities: Capabilities) -> None:
        self._targets, self._capabilities = targets, capabilities
        self._fixed_group_sizes = [size] if (size := request.recipe.group_size) else []
        self._alternatives = request.alternatives
        self._size = cache(self._ask_size)
        loading = {r.name for target in targets for r in target.plan.runtimes if not r.refusal}
        known = {name.lower(): name for name in loading}
        if unknown := [name for name in request.settings.runtime if name.lower() not in known]:
            raise RecipeError(
                f"--runtime {unknown[0]} is not among those that load this model in this format: "
                f"{', '.join(sorted(loading)) or 'none'}."
            )
        named = {known[name.lower()] for name in request.settings.runtime}
        self.runtimes = named or loading.intersection(DEFAULT_RUNTIMES) or loading

    def choices(self) -> list[Choice]:
        sets, kinds = defaultdict(list), defaultdict(list)
        plan = self._targets[0].plan
        tables_are_open = plan.embedding_scheme and not plan.recipe.embedding_bits
        for layer in plan.layers:
            if layer.scheme and (layer.spec.block or tables_are_open):
                sets[plan.fused_set(layer.spec)].append(layer)
        for name, layers in sets.items():
            shapes = tuple(layer.spec.shape for layer in layers)
            kinds[re.sub(r"\d+", "", name), shapes, *self._candidates(layers)].append(layers)
        found = []
        for alike in kinds.values() if self._capabilities.mixed_schemes else ():
            # Some runtimes need one scheme for a kind of layer in all blocks, or for all layers.
            if len(schemes := self._loadable(alike[0])) == 1 and len(alike) > 1:
                alike = [[layer for layers in alike for layer in layers]]
                schemes = self._loadable(alike[0])
            found += [self._choice(layers, schemes) for layers in alike]
        if any(len(choice.sizes) > 1 for choice in found):
            return found
        everything = [layer for layers in sets.values() for layer in layers]
        return [self._choice(everything, self._loadable(everything))] if everything else []

    def _candidates(self, layers: Layers) -> list[Scheme]:
        """The schemes that differ from the layers' only in what no rule or flag has fixed."""
        rules = {layer.rule for layer in layers if layer.rule}
        pinned = {rule.group_size for rule in rules if rule.group_size}
        kinds = {replace(layer.scheme, bits=0, group_size=0) for layer in layers if layer.scheme}
        if len(kinds) != 1 or len(pinned) > 1:
            return []
        (kind,) = kinds
        if self._alternatives:
            own = list(dict.fromkeys(layer.scheme for layer in layers if layer.scheme))
            is_fixed = any(rule.bits or rule.number_type for rule in rules)
            others = [s for s in self._alternatives if layers[0].spec.block or not s.inputs]
            return own if is_fixed else list(dict.fromkeys([*own, *others]))
        able = self._capabilities.narrowed_to(kind.number_type) or self._capabilities
        sizes = list(pinned) or self._fixed_group_sizes or able.group_sizes or _OFFERED_SIZES
        return [
            replace(kind, bits=bits, group_size=size)
            for bits in able.bits
            for size in sizes
            if all(rule.bits in (None, bits) for rule in rules)
            if all(layer.spec.shape[1] % size == 0 for layer in layers)
        ]

    def _loadable(self, layers: Layers) -> list[Scheme]:
        schemes = [s for s in self._candidates(layers) if self._loads(layers, s)]
        if len({layer.scheme for layer in layers}) > 1 and not schemes:
            raise RecipeError(f"{layers[0].spec.name} must share a scheme with layers that differ.")
        return schemes or [layer.scheme for layer in layers[:1] if layer.scheme]

    def _loads(self, layers: Layers, scheme: Scheme) -> bool:
        changed = {layer.spec for layer in layers}
        for target in self._targets:
            tried = [
                replace(p, scheme=scheme) if p.spec in changed else p for p in target.plan.layers
            ]
            try:
                _, plan = ask_packer(replace(target.plan, layers=tried), target.plugins)
            except RecipeError:
                return False
            needed = self.runtimes & {r.name for r in target.plan.runtimes if not r.refusal}
            if any(runtime.refusal and runtime.name in needed for runtime in plan.runtimes):
                return False
        return True

    def _choice(self, layers: Layers, schemes: list[Scheme]) -> Choice:
        sizes = {s: sum(self._size(layer.spec.shape, s) for layer in layers) for s in schemes}
        return Choice(tuple(layer.spec.name for layer in layers), sizes)

    def _ask_size(self, shape: tuple[int, int], scheme: Scheme) -> int:
        return sum(spec.nbytes for spec in self._targets[0].describe(shape, scheme).values())
