"""Checks that exercise everything a packer declares."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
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
from bitlathe.manifest import Capabilities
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
    size, top = (shape[0], scheme.groups(shape[1])), scheme.max_code + 1
    scales = torch.randn(size) * 10 ** -(6 * torch.rand(size))
    scales = limits.round_scales(scales if limits.signed_scales else scales.abs())
    zeros = torch.randint(limits.lowest_zero, top, size)
    zeros[0], zeros[-1] = limits.lowest_zero, scheme.max_code
    zeros = zeros.fill_(scheme.midpoint) if scheme.symmetric else zeros
    codes = torch.randint(top, shape)
    return QuantizedWeight(codes.byte(), Grid(scales, zeros.byte()), scheme)


def _schemes(able: Capabilities) -> Iterator[Scheme]:
    symmetries = (True, False) if able.asymmetric else (True,)
    return itertools.starmap(
        Scheme, itertools.product(able.bits, able.group_sizes or (32, -1), symmetries)
    )


def _width(able: Capabilities) -> int:
    return 2 * math.lcm(32, *able.shape_multiples, *(able.group_sizes or ()))


def _options(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "asym": not scheme.symmetric}


def _every_declared_scheme_unpacks_exactly(bench: Bench) -> None:
    able = bench.plugin.capabilities({})
    folder = bench.model(width=_width(able))
    model, _ = opened(folder, runnable=False)
    algorithm = bench.catalog.working("algorithm")[0].name
    for scheme in _schemes(able):
        options = {"algo": algorithm, "format": bench.plugin.name, **_options(scheme)}
        plan = bitlathe.plan(folder, **options)
        (target,) = make_targets(
            plan, model, [bench.plugin], Plugins([bench.plugin]), bench.catalog
        )
        # The smallest shape that it declares, and one that is not square.
        rows, columns = able.shape_multiples
        columns = math.lcm(columns, scheme.group_size)
        for shape in ((rows, columns), (5 * rows, 3 * columns)):
            _round_trip(target, _extreme(shape, scheme, target.plan.limits))
        if able.group_index and scheme.group_size != -1:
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
    model, (first, *_, last) = bench.model(width=_width(able)), [*_schemes(able)] * 2
    cases = [_options(first), _options(last) | {"ignore": ["layers.0.mlp", "o_proj"]}]
    if able.mixed_schemes:
        rule = ",".join(f"{key}={value}" for key, value in _options(last).items())
        cases.append(_options(first) | {"layer": f"layers.1.self_attn:{rule}"})
    for options in cases:
        result = bench.quantize(model, listeners=[extremes := _Extremes()], **options)
        checkpoint = Checkpoint(result.output, Access(), runnable=False)
        found = {layer.spec.name: checkpoint.unpack(layer) for layer in checkpoint.packed}
        require(found.keys() == extremes.results.keys(), f"with {options} it reads other layers")
        for name, weight in extremes.results.items():
            require(same_weight(found[name], weight), f"with {options} it reads {name} differently")
        loaded = bitlathe.load(result.output, device="cpu")
        for name, weight in extremes.results.items():
            decoded = loaded.get_submodule(name).weight
            require(decoded.equal(weight.dequantize()), f"it decodes {name} to other values")


PACKER = [_every_declared_scheme_unpacks_exactly, _its_checkpoints_read_back_whole]
