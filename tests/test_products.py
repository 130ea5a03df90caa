import pytest
import torch

from bitlathe.contracts import _products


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
