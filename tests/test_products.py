import pytest
import torch

from bitlathe.contracts import _products, operand, product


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
