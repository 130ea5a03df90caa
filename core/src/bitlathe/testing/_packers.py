"""Checks that exercise everything a packer declares."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

import bitlathe
from bitlathe._checkpoint.packing import pack_layer, same_weight
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._model.files import Access
from bitlathe._plan.target import Target, ask_packer, make_targets
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import Block, Grid, GridLimits, QuantizedWeight, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import WHOLE_ROW, Capabilities
from bitlathe.testing._bench import Bench, opened, require


class _Extremes:
    """Stands in for the algorithm, with results that reach every limit of the format."""

    def __init__(self) -> None:
        self.results: dict[str, QuantizedWeight] = {}

    @hookimpl(tryfirst=True)
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        own = {n: _extreme(k.weight.shape, k.scheme, block.limits) for n, k in block.layers.items()}
        self.results |= own
        return own


def _extreme(shape: tuple[int, ...], scheme: Scheme, limits: GridLimits) -> QuantizedWeight:
    size, (lowest, highest) = (shape[0], scheme.groups(shape[1])), limits.zero_range(scheme)
    scales = torch.randn(size) * 10 ** -(6 * torch.rand(size))
    if limits.type_of(scheme).shared_by_fused:
        scales = scales.clamp(-1, 1).index_fill_(0, torch.tensor(0), 2)  # every layer's peak
    zeros = torch.randint(lowest, highest + 1, size)
    zeros[0], zeros[-1] = lowest, highest
    offsets = torch.randn(size) * scales
    grid = Grid(scales if limits.signed_scales else scales.abs(), zeros.byte(), offsets)
    grid = limits.fit(grid, scheme)
    codes = torch.randint(scheme.max_code + 1 if grid.levels is None else len(grid.levels), shape)
    return QuantizedWeight(codes.byte(), grid, scheme)


def declared_schemes(capabilities: Capabilities) -> Iterator[Scheme]:
    for kind in capabilities.number_types:
        able = capabilities.narrowed_to(kind.name) or capabilities
        symmetries = [True] * able.symmetric + [False] * able.asymmetric
        for fields in itertools.product(able.bits, able.group_sizes or (32, WHOLE_ROW), symmetries):
            yield Scheme(*fields, kind.name)


def fitting_width(able: Capabilities) -> int:
    sizes = [scheme.group_size for scheme in declared_schemes(able)]
    blocks = [kind.outer_block[1] for kind in able.number_types if kind.outer_block]
    return 2 * math.lcm(32, *able.shape_multiples, *sizes, *blocks)


def scheme_options(scheme: Scheme) -> dict[str, Any]:
    options = asdict(scheme)
    del options["inputs"]
    options["asym"] = not options.pop("symmetric")
    return options


def _every_declared_scheme_unpacks_exactly(bench: Bench) -> None:
    able = bench.plugin.capabilities({})
    folder = bench.model(width=fitting_width(able))
    model, _ = opened(folder, runnable=False)
    algorithm = max(bench.catalog.working("algorithm"), key=lambda p: len(p.manifest.features)).name
    for scheme in declared_schemes(able):
        options = {"algo": algorithm, "format": bench.plugin.name, **scheme_options(scheme)}
        plan = bitlathe.plan(folder, **options)
        (target,) = make_targets(
            plan, model, [bench.plugin], Plugins([bench.plugin]), bench.catalog
        )
        # The smallest shape that it declares, and one that is not square.
        rows, columns = able.shape_multiples
        outer = target.plan.limits.type_of(scheme).outer_block or (1, 1)
        columns = math.lcm(columns, scheme.group_size, outer[1])
        for shape in ((rows, columns), (5 * rows, 3 * columns)):
            _round_trip(target, _extreme(shape, scheme, target.plan.limits))
        if able.group_index and scheme.group_size != WHOLE_ROW:
            config, plan = ask_packer(replace(target.plan, regroups=True), target.plugins)
            target = replace(target, config=config)
            weight = _extreme(shape, scheme, plan.limits)
            index = weight.column_groups()[torch.randperm(shape[1])]
            _round_trip(target, replace(weight, group_index=index))


def _round_trip(target: Target, weight: QuantizedWeight) -> None:
    layer, (rows, columns), scheme = target.packed[0], weight.codes.shape, weight.scheme
    specs = target.describe((rows, columns), scheme)
    spec = replace(
        layer.spec, name=f"a {rows} x {columns} layer at {scheme}", shape=(rows, columns)
    )
    pack_layer(target, replace(layer, spec=spec, scheme=scheme, tensors=specs), weight)


def _its_checkpoints_read_back_whole(bench: Bench) -> None:
    able = bench.plugin.capabilities({})
    model, (first, *_, last) = bench.model(width=fitting_width(able)), [*declared_schemes(able)] * 2
    cases = [scheme_options(first), scheme_options(last) | {"ignore": ["layers.0.mlp", "o_proj"]}]
    if able.mixed_schemes:
        rule = ",".join(f"{key}={value}" for key, value in scheme_options(last).items())
        cases.append(scheme_options(first) | {"layer": f"layers.1.self_attn:{rule}"})
    for options in cases:
        result = bench.quantize(model, listeners=[extremes := _Extremes()], **options)
        checkpoint = Checkpoint(result.output, Access(), runnable=False)
        found = {layer.spec.name: checkpoint.unpack(layer) for layer in checkpoint.packed}
        if embeddings := checkpoint.plan.layout.embeddings:
            found.pop(embeddings.name, None)  # which are rounded without an algorithm
        require(found.keys() == extremes.results.keys(), f"with {options} it reads other layers")
        for name, weight in extremes.results.items():
            require(same_weight(found[name], weight), f"with {options} it reads {name} differently")
        loaded = bitlathe.load(result.output, device="cpu")
        for name, weight in extremes.results.items():
            decoded = loaded.get_submodule(name).weight
            require(decoded.equal(weight.dequantize()), f"it decodes {name} to other values")


PACKER = [_every_declared_scheme_unpacks_exactly, _its_checkpoints_read_back_whole]
