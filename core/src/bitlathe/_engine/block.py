"""The `Block` that plugins get."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._engine.calibration import Calibration, Group
from bitlathe._engine.links import find_links
from bitlathe._engine.network import Visit
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plan.link_rules import LinkFilter
from bitlathe._plugins.selection import Plugins
from bitlathe._plugins.validation import grid_fault, scale_sets
from bitlathe._support.tensors import is_finite
from bitlathe.contracts import (
    Block,
    Grid,
    GridLimits,
    Layer,
    Link,
    Panel,
    QuantizedWeight,
    Scheme,
    Stage,
    Statistics,
)
from bitlathe.contracts._panels import find_panels, lone_panel, most_at_once
from bitlathe.errors import PluginError

_ALL_LINKS = LinkFilter()


def observe(
    plugins: Plugins,
    place: str,
    weight: Tensor,
    scheme: Scheme,
    limits: GridLimits,
    importance: Tensor | None = None,
) -> Grid:
    """The observer's grid, checked."""
    grid = plugins.call(
        hooks.bitlathe_observe, weight=weight, scheme=scheme, limits=limits, importance=importance
    )
    fault = grid_fault(grid, weight.shape, scheme, limits)
    if not fault and not grid.scales.all():
        fault = "has a scale of zero"
    if not fault:
        return grid
    if not is_finite(weight):
        raise ValueError("it gave the observer NaN or infinity")
    (observer,) = plugins.of_kind("observer")
    raise PluginError(f"The {observer} failed: its result in {place} {fault}.")


class LoadedBlock(Block):
    def __init__(
        self, visit: Visit, plan: BlockPlan, plugins: Plugins, link_filter: LinkFilter = _ALL_LINKS
    ) -> None:
        runner = visit.runner
        self.name, self.device, self.processes = visit.name, runner.device, visit.world.size
        self.limits, self.blocks_after = plan.limits, plan.blocks_after
        self.generator = torch.Generator().manual_seed(plan.seed)
        self.layers = {
            spec.name: Layer(
                spec.name, runner.tensor(spec.weight).contiguous(), scheme, plan.is_tied
            )
            for spec, scheme in plan.schemes.items()
        }
        self.vectors = {name: runner.parameters[name] for name in runner.model.vectors(visit.name)}
        weights = {name: layer.weight for name, layer in self.layers.items()}
        self._calibration = Calibration(visit, weights)
        self.batch_count = self._calibration.batch_count
        self.start = {}
        self.output_hessians = {}
        self.adjusted: dict[str, Tensor] = {}
        """The changed vectors, as they will be stored."""
        self._visit, self._plugins = visit, plugins
        self._links: list[Link] | None = None
        self._link_filter = link_filter
        self._schemes = plan.schemes
        self._used: dict[str, QuantizedWeight] = {}
        self._newly_used: dict[str, QuantizedWeight] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._calibration.close()

    @property
    def calibration(self) -> Calibration:
        """With all that `use` has been given."""
        self._apply_used()
        return self._calibration

    @contextmanager
    def narrowed(self, names: Collection[str], plugins: Plugins) -> Iterator[None]:
        """Show an algorithm only these layers, and answer it with the observer of `plugins`."""
        everything = self.layers, self._plugins
        self.layers, self._plugins = {name: self.layers[name] for name in names}, plugins
        self.start = {}
        try:
            yield
        finally:
            self.layers, self._plugins = everything

    def observe(self, weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Grid:
        return observe(self._plugins, self.name, weight, scheme, self.limits, importance)

    def observe_layers(
        self, weights: Mapping[str, Tensor], importance: Mapping[str, Tensor] | None = None
    ) -> dict[str, Grid]:
        specs = [self._visit.runner.layout.layers[name] for name in weights]
        sets = scale_sets({spec: self.layers[spec.name].scheme for spec in specs}, self.limits)
        # Layers that share a scale are observed as one, under the name of the first.
        members = {own[0].name: [spec.name for spec in own] for own in sets}
        merged = {
            first: torch.cat([weights[name] for name in names]) if names[1:] else weights[first]
            for first, names in members.items()
        }
        grids: dict[str, Grid] = {}
        for first, whole in self._observe_panels(merged, importance).items():
            heights = [len(weights[name]) for name in members[first]]
            grids |= dict(zip(members[first], whole.split(heights), strict=True))
        return grids

    def _observe_panels(
        self, weights: Mapping[str, Tensor], importance: Mapping[str, Tensor] | None
    ) -> dict[str, Grid]:
        (observer,) = self._plugins.of_kind("observer")
        widths = {name: layer.weight.shape[1] for name, layer in self.layers.items()}
        are_whole = all(weight.shape[1] == widths[name] for name, weight in weights.items())
        if are_whole and "panels" in observer.manifest.features:
            panels = self._panels_of(weights, weights)
        else:
            panels = [lone_panel(name, self.layers[name].scheme, self.limits) for name in weights]
        shares = {own: self._shares(len(weights[own.names[0]]), own.scheme) for own in panels}

        def observe_rows(task: tuple[Panel, slice]) -> Grid:
            panel, rows = task
            weight = panel.join({name: weights[name][rows] for name in panel.names})
            columns = panel.join(importance) if importance else None
            return observe(self._plugins, self.name, weight, panel.scheme, panel.limits, columns)

        tasks = [(panel, rows) for panel in panels for rows in shares[panel]]
        observed = iter(self.map(observe_rows, tasks))
        grids: dict[str, Grid] = {}
        for panel in panels:
            grids |= panel.split(Grid.cat([next(observed) for _ in shares[panel]]))
        return grids

    def panels(self, values: Mapping[str, object] | None = None) -> list[Panel]:
        return self._panels_of(self.layers, values)

    def links(self) -> list[Link]:
        links = (link for link in self.all_links() if self.layers.keys() & link.consumers)
        return list(filter(self._link_filter.admits, links))

    def all_links(self) -> list[Link]:
        if self._links is None:
            self.calibration.require_stream()
            waiting = self._visit.streams[0].waiting_at(self.name)
            own = (
                find_links(self._visit, waiting[0])
                if waiting and self._visit.world.is_leader
                else []
            )
            self._links = self._visit.world.gather(own)[0]
        return self._links

    def stages(self) -> Iterator[Stage]:
        for stage in self.calibration.stages():
            groups = [tuple(self.layers[n] for n in names if n in self.layers) for names in stage]
            if any(groups):
                yield _Stage(self, [group for group in groups if group])

    def use(self, name: str, weight: QuantizedWeight) -> None:
        if name not in self.layers:
            raise KeyError(f"{name} is not one of the layers to quantize")
        if self._calibration.has_data and self._used.get(name) is not weight:
            self._used[name] = self._newly_used[name] = weight
            # Small experts wait until they are needed, to be dequantized in panels.
            spec = self._visit.runner.layout.layers[name]
            if most_at_once(spec, self.device, spec.size) == 1:
                self._apply_used()

    def adjust(self, name: str, vector: Tensor) -> None:
        if vector.shape != self.vectors[name].shape:
            raise ValueError(f"{name} must keep its shape")
        self.adjusted[name] = self._visit.runner.model.as_stored(name, vector.clone())
        self.calibration.change(name, self.adjusted[name].to(self.device))

    def forward(
        self,
        batch: int,
        tensors: Mapping[str, Tensor],
        *,
        reference_inputs: bool = False,
        mixed_precision: bool | None = None,
    ) -> Tensor:
        return self.calibration.forward(batch, tensors, reference_inputs, mixed_precision)

    def reference_output(self, batch: int) -> Tensor:
        return self.calibration.reference_output(batch)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        world = self._visit.world
        shares = world.gather([function(item) for item in world.share(items)])
        return [shares[n % self.processes][n // self.processes] for n in range(len(items))]

    def note(self, message: str, layer: str | None = None) -> None:
        self._notes[message].append(layer or self.name)

    def all_notes(self) -> dict[str, list[str]]:
        """Those of every process."""
        merged: dict[str, dict[str, None]] = defaultdict(dict)
        for notes in self._visit.world.gather(dict(self._notes)):
            for message, layers in notes.items():
                merged[message] |= dict.fromkeys(layers)
        return {message: list(layers) for message, layers in merged.items()}

    def _apply_used(self) -> None:
        weights, self._newly_used = self._newly_used, {}
        for panel in self._panels_of(weights, weights) if weights else ():
            whole = panel.join(weights).dequantize().to(self.device)
            for name, weight in panel.split(whole).items():
                self._calibration.change(name, weight)

    def _panels_of(self, names: Collection[str], values: Mapping[str, Any] | None) -> list[Panel]:
        schemes = {spec: scheme for spec, scheme in self._schemes.items() if spec.name in names}
        return find_panels(schemes, self.limits, self.device, values)

    def _shares(self, height: int, scheme: Scheme) -> list[slice]:
        """Some rows for each process."""
        # Where a scale spans rows, a split would make it depend on the number of processes.
        parts = 1 if self.limits.type_of(scheme).spans_rows else self.processes
        step = math.ceil(height / parts)
        return [slice(start, start + step) for start in range(0, height, step)]


class _Stage(Stage):
    def __init__(self, block: LoadedBlock, groups: list[Group]) -> None:
        self._block, self.groups = block, groups

    def feed(self, statistics: Mapping[Group, Statistics], reference: bool = False) -> None:
        self._block.calibration.feed(statistics, reference)
