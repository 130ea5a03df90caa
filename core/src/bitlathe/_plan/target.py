"""A plan made concrete for one format: its config, its tensors, its size and its readers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bitlathe import hooks
from bitlathe._model.model import Model
from bitlathe._plan import checks
from bitlathe._plan.contents import Contents, PackedLayer, list_contents
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import GridLimits, Plan, Scheme, TensorSpec
from bitlathe.errors import RecipeError
from bitlathe.manifest import Capabilities, NumberType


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
    def container(self) -> str | None:
        """The name of the file that holds the weights, if they are not in safetensors shards."""
        named = self.plugins.call(hooks.bitlathe_name_container, plan=self.plan)
        return named or self.packer.manifest.container

    @property
    def packed(self) -> list[PackedLayer]:
        return [layer for contents in self.units.values() for layer in contents.packed]

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for unit in self.units.values() for name, spec in unit.tensors.items()}

    def describe(self, shape: tuple[int, int], scheme: Scheme) -> dict[str, TensorSpec]:
        return self.plugins.call(
            hooks.bitlathe_describe_tensors,
            shape=shape,
            scheme=scheme,
            limits=self.plan.limits,
            config=self.config,
        )

    def with_plan(self, **changes: Any) -> "Target":
        return replace(self, plan=replace(self.plan, **changes))


def make_targets(
    shared: Plan, model: Model, packers: Sequence[Plugin], plugins: Plugins, catalog: Catalog
) -> list[Target]:
    """`plugins` holds the first packer. The first plan gets the notes and problems of all."""
    targets: list[Target] = []
    for packer in packers:
        checks.require_format_fits(shared, packer, catalog)
        own = plugins
        if targets:
            own = Plugins([packer, *plugins.of_kind("adapter")], shared.recipe.options)
        subfolder = packer.name if len(packers) > 1 else ""
        target = _make_target(shared, model, packer, own, subfolder)
        targets.append(target.with_plan(size_advice=_size_advice(target, model, catalog)))
    first, *others = targets
    if others and any(site.tensors for unit in first.units.values() for site in unit.sites):
        raise RecipeError("Static ranges of activations are stored in one format: name only one.")
    notes, problems = [*shared.notes, *first.plan.notes], list(first.plan.problems)
    for target in others:
        notes += [f"{target.packer.name}: {note}" for note in target.plan.notes]
        problems += [f"{target.packer.name}: {problem}" for problem in target.plan.problems]
    return [first.with_plan(notes=notes, problems=problems), *others]


def ask_packer(plan: Plan, plugins: Plugins) -> tuple[dict[str, Any], Plan]:
    """The packer's config for a plan, and the plan with that packer's notes and runtimes."""
    # Packers of release 0.1.0 append to the notes, so they get a list of their own.
    plan = replace(plan, notes=[])
    config = plugins.call(hooks.bitlathe_write_config, plan=plan)
    runtimes = plugins.call(hooks.bitlathe_check_runtimes, plan=plan, config=config) or []
    remarks = plugins.call(hooks.bitlathe_remark, plan=plan) or []
    return config, replace(plan, runtimes=runtimes, notes=[*plan.notes, *remarks])


def _make_target(
    shared: Plan, model: Model, packer: Plugin, plugins: Plugins, subfolder: str
) -> Target:
    capabilities = packer.capabilities(shared.recipe.options)
    limits = grid_limits([capabilities], model.dtype, shared.recipe.signed_scales)
    config, plan = ask_packer(replace(shared, limits=limits, fuses=capabilities.fuses), plugins)
    units = list_contents(plan, model, plugins, config)
    target = Target(packer, plugins, plan, config, units, subfolder)
    return target.with_plan(
        problems=checks.find_problems(plan),
        tensor_parallel_sizes=plugins.call(hooks.bitlathe_count_splits, plan=plan) or [],
        source_bytes=sum(spec.nbytes for spec in model.files.tensors.values()),
        **_sizes(target),
    )


def common_capabilities(formats: Sequence[Capabilities]) -> Capabilities:
    """The schemes and shapes that all the formats hold."""
    listed = [f.group_sizes for f in formats if f.group_sizes]
    rows, columns = zip(*(f.shape_multiples for f in formats), strict=True)
    return Capabilities(
        bits=tuple(b for b in formats[0].bits if all(b in f.bits for f in formats)),
        group_sizes=tuple(s for s in listed[0] if all(s in o for o in listed)) if listed else None,
        mixed_schemes=all(f.mixed_schemes for f in formats),
        shape_multiples=(math.lcm(*rows), math.lcm(*columns)),
        number_types=_common_types(formats),
        embeddings=min(
            (f.embeddings for f in formats), key=["float", "on request", "packed"].index
        ),
        fuses=any(f.fuses for f in formats),
        usual_group_size=min(f.usual_group_size for f in formats),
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
        number_types=_common_types(formats),
    )


def require_no_problems(plan: Plan, force: bool) -> None:
    if plan.problems and not force:
        raise RecipeError(" ".join(plan.problems) + " Pass --force to go on all the same.")


def _common_types(formats: Sequence[Capabilities]) -> tuple[NumberType, ...]:
    return tuple(k for k in formats[0].number_types if all(k in f.number_types for f in formats))


def _size_advice(target: Target, model: Model, catalog: Catalog) -> str | None:
    plan, layout = target.plan, target.plan.layout
    # No runtime loads the packed embeddings of a model with another task.
    if layout.task or not (plan.quantized and layout.embeddings):
        return None
    tables = filter(None, [layout.embeddings, layout.layers.get(layout.head or "")])
    packed = {spec for spec, _ in plan.quantized}
    parameters = [spec.weight.parameter for spec in tables if spec not in packed]
    floats = {key for name in parameters for key in model.source_tensors(name)}
    # A container may drop or round them, so the size is asked for with and without.
    specs = target.tensors
    rest = _output_bytes(target, {key: spec for key, spec in specs.items() if key not in floats})
    size = plan.output_bytes - rest
    if size < plan.output_bytes / 4 or size < 2 * layout.embeddings.size:
        return None
    share = f"Float embeddings are {size / plan.output_bytes:.0%} of that size."
    if plan.embedding_scheme:
        return f"{share} --lm-head packs those of the output layer."
    # Where a format packs them only on request, runtimes are not known to load them tied.
    kinds = {"packed"} if layout.is_tied else {"packed", "on request"}
    able = [p.name for p in catalog.working("packer") if p.capabilities({}).embeddings in kinds]
    if not able:
        return share
    advice = f"{share} --embedding-bits 8 packs them"
    if target.packer.name in able:
        return f"{advice}."
    return f"{advice}, if your runtime loads --format {' or '.join(able)}."


def _output_bytes(target: Target, specs: Mapping[str, TensorSpec]) -> int:
    contained = target.plugins.call(hooks.bitlathe_measure_container, plan=target.plan, specs=specs)
    return contained or sum(spec.nbytes for spec in specs.values())


def _sizes(target: Target) -> dict[str, float]:
    specs = target.tensors
    packed = [spec for layer in target.packed for spec in layer.tensors.values()]
    weights = sum(layer.spec.size for layer in target.packed)
    floats = sum(math.prod(spec.shape) for spec in specs.values())
    floats -= sum(math.prod(spec.shape) for spec in packed)
    return {
        "output_bytes": _output_bytes(target, specs),
        "bits_per_weight": 8 * sum(spec.nbytes for spec in packed) / max(weights, 1),
        "quantized_share": weights / (weights + floats),
    }
