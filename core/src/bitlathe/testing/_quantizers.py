"""Checks for the plugins that decide the weights: algorithms, observers and allocators."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from bitlathe import hooks
from bitlathe._plugins.selection import Plugins
from bitlathe._plugins.validation import result_fault
from bitlathe.contracts import Block, Grid, GridLimits, QuantizedWeight, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import INTEGERS, Activations
from bitlathe.testing._bench import Bench, contents, divergence, require
from bitlathe.testing._packers import declared_schemes, fitting_width, scheme_options

# Clipping and tuning trade one error for another, so some slack is no fault.
_SLACK = 1.3


class _Witness:
    """Rounds every layer plainly in place of the algorithm, or else watches the algorithm."""

    def __init__(self, rounds: bool = False, stops: bool = False) -> None:
        self._rounds, self._stops, self.changed = rounds, stops, False

    @hookimpl(specname="bitlathe_quantize_block", tryfirst=True)
    def bitlathe_round(self, block: Block) -> dict[str, QuantizedWeight] | None:
        if not self._rounds:
            return None
        grids = block.observe_layers({name: layer.weight for name, layer in block.layers.items()})
        return {
            name: _rounded(layer.weight, layer.scheme, block.limits, grids[name])
            for name, layer in block.layers.items()
        }

    @hookimpl(wrapper=True)
    def bitlathe_quantize_block(self, block: Block) -> Generator[None, Any, Any]:
        before = {name: layer.weight.clone() for name, layer in block.layers.items()}
        results = yield
        self.changed |= not all(block.layers[n].weight.equal(w) for n, w in before.items())
        return results

    @hookimpl
    def bitlathe_block_finished(self) -> None:
        if self._stops:
            raise KeyboardInterrupt


def _rounded(
    weight: torch.Tensor, scheme: Scheme, limits: GridLimits, shared: Grid | None = None
) -> QuantizedWeight:
    """On the min-max grid, unless the layer must keep a grid `shared` with others."""
    grid = limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme)
    if shared and limits.type_of(scheme).shared_by_fused:
        grid = shared
    return QuantizedWeight.nearest(weight, grid, scheme)


def _compare_with_rounding(bench: Bench, family: str, width: int = 64, **scheme: Any) -> None:
    model, witness = bench.model(family, width), _Witness()
    own = divergence(bench.quantize(model, listeners=[witness], **scheme))
    plain = divergence(bench.quantize(model, listeners=[_Witness(rounds=True)], **scheme))
    require(not witness.changed, "it changes a layer's original weight")
    require(own < _SLACK * plain, f"with {scheme} its KL is {own:.3g}, and rounding's {plain:.3g}")


def _it_does_about_as_well_as_rounding(bench: Bench) -> None:
    _compare_with_rounding(bench, "llama", bits=4, group_size=32, signed_scales=False)
    _compare_with_rounding(bench, "llama", bits=3, group_size=-1, asym=True, layer="v_proj:bits=8")


def _it_works_on_experts(bench: Bench) -> None:
    _compare_with_rounding(bench, "mixtral", bits=4)


def _installed_types(bench: Bench) -> Iterator[tuple[int, dict[str, Any]]]:
    """A model's width and a run's options, for each set of features that the plugin claims."""
    seen = {(INTEGERS.features, INTEGERS.shared_by_fused)}
    for packer in bench.catalog.working("packer"):
        able = packer.capabilities({})
        for kind in able.number_types:
            traits = kind.features, kind.shared_by_fused
            if traits not in seen and kind.features <= bench.plugin.manifest.features:
                seen.add(traits)
                own = replace(able, number_types=(kind,))
                options = scheme_options(next(declared_schemes(own)))
                yield max(fitting_width(own) // 2, 64), {"format": packer.name, **options}


def _it_serves_the_installed_number_types(bench: Bench) -> None:
    for width, options in _installed_types(bench):
        _compare_with_rounding(bench, "llama", width, **options)


def _compare_with_no_step(bench: Bench, family: str, width: int = 64, **options: Any) -> None:
    model = bench.model(family, width)
    own = divergence(bench.quantize(model, **options))
    plain = divergence(bench.quantize(model, steps=[], **options))
    case = f"on {family} with {options}" if options else f"on {family}"
    require(own < _SLACK * plain, f"{case} its KL is {own:.3g}, and {plain:.3g} without")


def _it_does_no_harm(bench: Bench) -> None:
    for family in ("llama", "mixtral"):
        _compare_with_no_step(bench, family)


def _it_harms_no_installed_number_type(bench: Bench) -> None:
    for width, options in _installed_types(bench):
        _compare_with_no_step(bench, "llama", width, **options)


def _it_resumes_to_the_same_bytes(bench: Bench) -> None:
    model, output = bench.model(), bench.folder / "resumed"
    with suppress(KeyboardInterrupt):
        bench.quantize(model, output, listeners=[_Witness(stops=True)])
    same = contents(bench.quantize(model, output)) == contents(bench.quantize(model))
    require(same, "the bytes differ: keep no state between blocks, and draw from block.generator")


def _its_grids_fit_every_format(bench: Bench) -> None:
    plugins, weight = Plugins([bench.plugin]), torch.randn(32, 64)
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs() + 1, -1, 1e-8 * weight[3]
    formats = GridLimits(), GridLimits(torch.bfloat16, signed_scales=False, lowest_zero=1)
    schemes = itertools.starmap(Scheme, itertools.product(range(2, 9), (32, -1), (True, False)))
    for scheme, limits, importance in itertools.product(schemes, formats, (None, torch.ones(64))):
        given = weight.clone()
        grid = plugins.call(
            hooks.bitlathe_observe,
            weight=given,
            scheme=scheme,
            limits=limits,
            importance=importance,
        )
        require(weight.equal(given), "it changes the weight")
        require(isinstance(grid, Grid), "it returns no Grid")
        result = QuantizedWeight.nearest(weight, grid, scheme)
        fault = result_fault(result, (32, 64), scheme, limits, regroups=False)
        require(not fault, f"for {scheme} within {limits}, its result {fault}")
        require(bool(grid.scales.all()), f"for {scheme} it gives a scale of zero")
        own, plain = (
            r.dequantize().dist(weight) for r in (result, _rounded(weight, scheme, limits))
        )
        require(
            bool(own < _SLACK * plain),
            f"for {scheme} its error is {own / plain:.1f} times min-max's",
        )


def _its_ranges_hold_most_activations(bench: Bench) -> None:
    if "ranges" not in bench.plugin.manifest.features:
        return
    values = torch.linspace(-4, 6, 201)
    counts = (1e4 * (-values.square() / 2).exp()).long() + 1
    scheme = Activations(bits=8, per="tensor", static=True)
    found = Plugins([bench.plugin]).call(
        hooks.bitlathe_observe_range, values=values, counts=counts, scheme=scheme
    )
    require(found is not None, "it claims the feature `ranges`, and returns none")
    low, high = found
    require(-12 < low < -2 < 2 < high < 12, f"for normal values its range is {low} to {high}")


def _it_serves_a_whole_run(bench: Bench) -> None:
    _compare_with_rounding(bench, "llama", bits=4)


def _it_spends_a_budget_well(bench: Bench) -> None:
    model = bench.model()
    small, large = (bench.quantize(model, target_bits=bits) for bits in (3.5, 6))
    require(large.plan.bits_per_weight > 5, "it leaves much of a budget of 6 bits unused")
    require(divergence(large) < divergence(small), "a larger budget gives no better model")
    require(
        contents(small) == contents(bench.quantize(model, target_bits=3.5)), "it does not repeat"
    )


ALGORITHM = [
    _it_does_about_as_well_as_rounding,
    _it_works_on_experts,
    _it_serves_the_installed_number_types,
    _it_resumes_to_the_same_bytes,
]
OBSERVER = [
    _its_grids_fit_every_format,
    _its_ranges_hold_most_activations,
    _it_serves_a_whole_run,
    _it_serves_the_installed_number_types,
]
STEP = [_it_does_no_harm, _it_harms_no_installed_number_type, _it_resumes_to_the_same_bytes]
ALLOCATOR = [_it_spends_a_budget_well]
