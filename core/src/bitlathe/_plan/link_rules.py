"""Resolve the rules that limit a step to some links, against a model's module names."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitlathe._recipe.patterns import NameIndex
from bitlathe.contracts import Layout, Link, LinkRule, Step
from bitlathe.errors import RecipeError


@dataclass(frozen=True)
class _Found:
    rule: LinkRule
    producers: set[str]
    consumers: set[str]

    def selects(self, link: Link) -> bool:
        return link.producer in self.producers and not self.consumers.isdisjoint(link.consumers)


@dataclass(frozen=True)
class LinkFilter:
    rules: Sequence[_Found] = ()
    ignored: frozenset[str] = frozenset()

    def admits(self, link: Link) -> bool:
        if link.producer in self.ignored or self.ignored.issuperset(link.consumers):
            return False
        return not self.rules or any(rule.selects(link) for rule in self.rules)

    def idle(self, block: str, links: Sequence[Link]) -> list[str]:
        """The producers' patterns that name a module of this block, and select no link."""
        return [
            found.rule.producer
            for found in self.rules
            if any(name.startswith(f"{block}.") for name in found.producers)
            if not any(map(found.selects, links))
        ]


def resolve_link_rules(step: Step, layout: Layout) -> LinkFilter:
    if not (step.links or step.ignore):
        return LinkFilter()
    modules = [name for name, module in layout.model.named_modules() if hasattr(module, "weight")]
    by_name = {name: name for name in modules}
    for name in modules:
        stored = layout.sources.get(f"{name}.weight", ())
        by_name |= {key.removesuffix(".weight"): name for key in stored}
    for layer in layout.layers.values():
        by_name |= dict.fromkeys(layer.spellings, layer.name)
    index = NameIndex(by_name)

    def find(patterns: Sequence[str]) -> set[str]:
        return {name for pattern in patterns for name in index.search(pattern, pattern)}

    rules = [_Found(rule, find([rule.producer]), find(rule.consumers)) for rule in step.links]
    if rules and not any(found.producers and found.consumers for found in rules):
        raise RecipeError(
            f"None of the mappings of the step {step.name} fits this model, such as "
            f"{step.links[0].producer!r}: leave them out, and the links are found by a trace."
        )
    return LinkFilter(rules, frozenset(find(step.ignore)))


def unmatched_notes(step: Step, resolved: LinkFilter) -> list[str]:
    return [
        f"The step {step.name} has a mapping that matches nothing: {found.rule.producer}."
        for found in resolved.rules
        if not (found.producers and found.consumers)
    ]
