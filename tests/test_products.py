import pytest
import torch
from outputs import divergence

from bitlathe.contracts import _products, operand, product
from bitlathe.errors import RecipeError


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")
def test_the_onednn_route_gives_torchs_values_and_gradients(monkeypatch):
    monkeypatch.setattr(_products, "_ONEDNN", True)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).requires_grad_() for shape in [(2, 128, 320), (256, 320), (256,)]]
    assert _products._suits_onednn(inputs[0].flatten(0, 1), inputs[1])

    def results(linear):
        with torch.enable_grad():
            output = linear(*inputs)
            return output, torch.autograd.grad(
                output, inputs, torch.ones_like(output).cumsum(-1) / 256
            )

    expected = results(torch.nn.functional.linear)
    torch.testing.assert_close(results(_products.linear), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("onednn", {False, hasattr(torch.ops.mkldnn, "_linear_pointwise")})
@pytest.mark.parametrize("tokens", [500, 512])
def test_a_product_of_operands_is_added_to_part_of_a_matrix(monkeypatch, onednn, tokens):
    monkeypatch.setattr(_products, "_ONEDNN", onednn)
    torch.manual_seed(0)
    rows, total = torch.randn(tokens, 320), torch.randn(320, 320)
    expected = total.clone()
    expected[64:, :256] += (rows.T @ rows)[64:, :256]
    columns = operand(rows.T)
    assert _products._suits_onednn(columns[64:], columns[:256]) == onednn
    product(columns[64:], columns[:256], add_to=total[64:, :256])
    torch.testing.assert_close(total, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("tokens", [0, 3, 250, 256])
def test_bfloat16_products_are_near_torchs_in_both_directions(tokens):
    torch.manual_seed(0)
    shapes = [(1, tokens, 320), (256, 320), (256,)]
    inputs = [torch.randn(shape).requires_grad_() for shape in shapes]
    upstream = torch.randn(1, tokens, 256)

    def results(linear):
        with torch.enable_grad():
            output = linear(*inputs)
            return output, *torch.autograd.grad(output, inputs, upstream)

    found, expected = results(_products.bfloat16_linear), results(torch.nn.functional.linear)
    torch.testing.assert_close(found, expected, atol=0.5, rtol=0)
    assert found[0].equal(expected[0]) == (tokens < 32)


@pytest.fixture
def bfloat16_products(monkeypatch):
    """As on a CPU that has the type. It lists the heights of the products that use it."""
    heights = []

    def counted(inputs, weight, bias):
        heights.append(len(inputs))
        return _products.bfloat16_linear(inputs, weight, bias)

    monkeypatch.setattr("bitlathe._engine.device.has_bfloat16", lambda _: True)
    monkeypatch.setattr("bitlathe._engine.runner.bfloat16_linear", counted)
    monkeypatch.setattr(_products, "_ONEDNN_LEAST_WORK", 1)
    return heights


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_cpu_calibrates_in_bfloat16_if_asked_and_scores_in_float32(
    family, saved, run, bfloat16_products, monkeypatch
):
    monkeypatch.setenv("BITLATHE_CPU_BFLOAT16", "1")
    narrow = run(saved(family), algo="lathe")
    assert bfloat16_products
    bfloat16_products.clear()
    score = divergence(narrow)
    monkeypatch.delenv("BITLATHE_CPU_BFLOAT16")
    assert score == pytest.approx(divergence(run(saved(family), algo="lathe")), rel=0.2)
    assert not bfloat16_products


@pytest.mark.parametrize(("value", "cause"), [("off", "set it to 0 or 1"), ("1", "needs a run on")])
def test_a_setting_of_bfloat16_that_cannot_work_is_refused(value, cause, llama, run, monkeypatch):
    monkeypatch.setattr("bitlathe._engine.device.has_bfloat16", lambda _: False)
    monkeypatch.setenv("BITLATHE_CPU_BFLOAT16", value)
    with pytest.raises(RecipeError, match=cause):
        run(llama)
