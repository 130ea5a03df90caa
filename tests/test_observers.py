import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlathe.contracts import GridLimits, QuantizedWeight, Scheme
from bitlathe.manifest import Options
from bitlathe_minmax._observer import MinMax
from bitlathe_mlx import AFFINE
from bitlathe_mse import MseOptions, _offsets
from bitlathe_mse._observer import Mse, search_compiled, search_in_torch

schemes = st.builds(Scheme, st.sampled_from([2, 3, 4, 8]), st.sampled_from([-1, 32]), st.booleans())


def errors(weight, scheme, limits, observer="minmax", importance=None):
    if observer == "minmax":
        grid = MinMax(Options()).bitlathe_observe(weight, scheme, limits)
    else:
        grid = Mse(MseOptions()).bitlathe_observe(weight, scheme, limits, importance)
    return grid, QuantizedWeight.nearest(weight, grid, scheme).dequantize() - weight


@given(
    scheme=schemes,
    limits=st.builds(
        GridLimits,
        st.sampled_from([torch.float16, torch.bfloat16]),
        st.booleans(),
        st.integers(0, 1),
    ),
    size=st.sampled_from([1e-8, 1e-3, 1.0, 1e3]),
)
def test_awkward_groups_get_a_storable_grid_that_covers_them(scheme, limits, size):
    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * size
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    grid, error = errors(weight, scheme, limits)
    assert torch.equal(grid.scales, grid.scales.to(limits.scale_dtype).float())
    assert (grid.scales != 0).all() and (limits.signed_scales or (grid.scales > 0).all())
    assert limits.lowest_zero <= grid.zeros.min() and int(grid.zeros.max()) <= scheme.max_code
    assert (scheme.grouped(error).abs() <= 1.5 * grid.scales.abs()[..., None]).all()
    assert not error[0].any()


def test_a_signed_grid_holds_the_peak_exactly():
    weight = torch.tensor([[0.5, -0.25, 0.1, 0.0], [-0.5, 0.25, 0.1, 0.0]])
    grid, error = errors(weight, Scheme(2, 4), GridLimits())
    assert grid.scales.flatten().tolist() == [-0.25, 0.25]
    assert not error[:, 0].any()


@pytest.mark.parametrize("symmetric", [True, False])
def test_mse_beats_minmax_and_follows_importance(symmetric):
    torch.manual_seed(0)
    weight, importance = torch.randn(64, 128), torch.rand(128) ** 8
    scheme, limits = Scheme(3, 32, symmetric), GridLimits()
    plain, searched = (
        errors(weight, scheme, limits, name)[1].square() for name in ("minmax", "mse")
    )
    weighted = errors(weight, scheme, limits, "mse", importance)[1].square()
    assert searched.sum() < 0.95 * plain.sum()
    assert (weighted * importance).sum() < 0.8 * (searched * importance).sum()


@given(scheme=schemes)
def test_both_searches_agree(scheme):
    torch.manual_seed(0)
    groups, importance = scheme.grouped(torch.randn(50, 64)), scheme.grouped(torch.rand(64))
    start = GridLimits().cover(groups.amin(-1), groups.amax(-1), scheme)
    arguments = groups, importance, start, torch.linspace(0.5, 1.1, 13), scheme.max_code
    assert (search_compiled(*arguments) == search_in_torch(*arguments)).float().mean() > 0.98


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_search_with_offsets_agrees_in_both_kernels_and_beats_min_max(bits, monkeypatch):
    torch.manual_seed(0)
    limits = GridLimits(torch.float32, number_types=(AFFINE,))
    scheme, weight = Scheme(bits, 32, False, AFFINE.name), torch.randn(64, 128)
    weight[0], weight[1], weight[2] = 0, 0.5, weight[2].abs() + 3
    importance = torch.randn(128).exp()

    def error(grid):
        rounded = QuantizedWeight.nearest(weight, grid, scheme).dequantize()
        return float(((rounded - weight).square() * importance).sum())

    compiled = error(Mse(MseOptions()).bitlathe_observe(weight, scheme, limits, importance))
    monkeypatch.setattr(_offsets, "fit_compiled", _offsets.fit_in_torch)
    in_torch = error(Mse(MseOptions()).bitlathe_observe(weight, scheme, limits, importance))
    assert in_torch == pytest.approx(compiled, rel=0.03)
    assert compiled < 0.75 * error(limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme))
