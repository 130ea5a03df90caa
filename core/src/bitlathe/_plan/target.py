"""A plan made concrete for one format: its config, its tensors, its size and its readers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bitlathe._model.model import Model
from bitlathe._plan import checks
from bitlathe._plan.contents import Contents, PackedLayer, list_contents
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import GridLimits, Plan, Scheme, TensorSpec
from bitlathe.errors import RecipeError
from bitlathe.manifest import Capabilities


@dataclass(frozen=True)
class Target:
    packer: Plugin
    plugins: Plugins
    """A manager that holds this packer and no other."""
    plan: Plan
    config: dict[str, Any]
    """The output's `quantization_config`."""
    units: dict[str | None, Contents]
    subfolder: str
    """Where it goes within the output: empty, unless the run writes several formats."""

    @property
    def packed(self) -> list[PackedLayer]:
        return [layer for contents in self.units.values() for layer in contents.packed]

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for unit in self.units.values() for name, spec in unit.tensors.items()}

    def describe(self, shape: tuple[int, int], scheme: Scheme) -> dict[str, TensorSpec]:
        about = {"limits": self.plan.limits, "config": self.config}
        return self.plugins.call("describe_tensors", shape=shape, scheme=scheme, **about)


def make_targets(
    shared: Plan, model: Model, packers: Sequence[Plugin], plugins: Plugins, catalog: Catalog
) -> list[Target]:
    """`plugins` holds the first packer."""
    targets = []
    for number, packer in enumerate(packers):
        capabilities = packer.capabilities(shared.recipe.options)
        limits = grid_limits([capabilities], model.dtype, shared.recipe.signed_scales)
        plan = replace(shared, limits=limits, notes=[] if number else list(shared.notes))
        checks.require_format_fits(plan, packer, catalog)
        own = Plugins([packer], plan.recipe.options) if number else plugins
        config = own.call("write_config", plan=plan)
        plan.runtimes = own.call("check_runtimes", plan=plan, config=config) or []
        plan.problems = checks.find_problems(plan)
        plan.tensor_parallel_sizes = checks.tensor_parallel_sizes(plan)
        units = list_contents(plan, model, own, config)
        subfolder = packer.name if len(packers) > 1 else ""
        targets.append(Target(packer, own, plan, config, units, subfolder))
        _measure(targets[-1], model)
    for target in targets[1:]:
        targets[0].plan.notes += [f"{target.packer.name}: {note}" for note in target.plan.notes]
        targets[0].plan.problems += [f"{target.packer.name}: {p}" for p in target.plan.problems]
    return targets


def common_capabilities(formats: Sequence[Capabilities]) -> Capabilities:
    """The schemes and shapes that all the formats hold."""
    listed = [f.group_sizes for f in formats if f.group_sizes]
    rows, columns = zip(*(f.shape_multiples for f in formats), strict=True)
    return Capabilities(
        bits=tuple(b for b in formats[0].bits if all(b in f.bits for f in formats)),
        group_sizes=tuple(s for s in listed[0] if all(s in o for o in listed)) if listed else None,
        mixed_schemes=all(f.mixed_schemes for f in formats),
        shape_multiples=(math.lcm(*rows), math.lcm(*columns)),
    )


def grid_limits(
    formats: Sequence[Capabilities], model_dtype: torch.dtype, signed: bool = True
) -> GridLimits:
    """Limits under which every one of the formats holds a grid exactly."""
    dtypes = {
        model_dtype if f.scale_dtype == "model" else getattr(torch, f.scale_dtype) for f in formats
    }
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return GridLimits(
        coarsest,
        signed and all(f.signed_scales for f in formats),
        max(f.lowest_zero for f in formats),
        also_float16=coarsest != torch.float16 and torch.float16 in dtypes,
    )


def require_no_problems(plan: Plan, force: bool) -> None:
    if plan.problems and not force:
        raise RecipeError(" ".join(plan.problems) + " Pass --force to go on all the same.")


def _measure(target: Target, model: Model) -> None:
    plan, specs = target.plan, target.tensors
    weights = sum(layer.spec.size for layer in target.packed)
    packed = [spec for layer in target.packed for spec in layer.tensors.values()]
    floats = sum(math.prod(s.shape) for s in specs.values()) - sum(
        math.prod(s.shape) for s in packed
    )
    plan.source_bytes = sum(spec.nbytes for spec in model.files.tensors.values())
    plan.output_bytes = target.plugins.call("measure_container", plan=plan, specs=specs) or sum(
        spec.nbytes for spec in specs.values()
    )
    plan.bits_per_weight = 8 * sum(spec.nbytes for spec in packed) / weights
    plan.quantized_share = weights / (weights + floats)
