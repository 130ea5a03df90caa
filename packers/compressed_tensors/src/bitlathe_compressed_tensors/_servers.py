"""Which schemes vLLM and SGLang have kernels for. The cards were read from their source."""

from dataclasses import dataclass

from bitlathe.contracts import Plan, Scheme
from bitlathe.manifest import ALL_ROWS, WHOLE_ROW
from bitlathe_compressed_tensors._types import NUMBER_TYPES, PRESETS
from bitlathe_serving import rules

_TURING, _AMPERE, _BLACKWELL = "Turing (T4)", "Ampere (A100)", "Blackwell (B200)"
_ADA = "Ada (L4; also H100 and newer)"


@dataclass(frozen=True)
class Kernel:
    natively: str | None
    """The cards that multiply in the low precision, with the inputs rounded too."""
    as_weights: str | None = None
    """The older cards, which keep the weights small and multiply in 16 bits."""
    serves_experts: bool = True

    def __str__(self) -> str:
        ways = {"natively": self.natively, "with 16-bit inputs": self.as_weights}
        return ", ".join(f"{way} {cards}" for way, cards in ways.items() if cards)


def _since(natively: str | None, as_weights: str | None = None, experts: bool = True) -> Kernel:
    return Kernel(natively and f"from {natively}", as_weights and f"from {as_weights}", experts)


VLLM = {
    "integers": _since(None, _TURING),
    "W8A8": _since(_TURING),
    "integers with integer inputs": _since(_TURING, experts=False),
    "W4AFP8": Kernel("on Hopper (H100) alone"),
    "FP8": _since(_ADA, _TURING),
    "FP8A16": _since(None, _TURING, experts=False),
    "NVFP4": _since(_BLACKWELL, _TURING),
    "NVFP4A16": _since(None, _TURING),
    "MXFP4": _since(_BLACKWELL, _AMPERE),
    "MXFP8": _since(_BLACKWELL, _TURING),
    # It pays no heed to the lack of input_activations.
    "MXFP4A16": Kernel(f"from {_BLACKWELL}, with the inputs rounded", f"from {_AMPERE}"),
    "MXFP8A16": Kernel(f"from {_BLACKWELL}, with the inputs rounded", f"from {_TURING}"),
    "MXFP4 with FP8 inputs": _since(_BLACKWELL),
}
SGLANG = {
    "integers": _since(None, _AMPERE),
    "W8A8": _since(_AMPERE, experts=False),
    "FP8": _since(_ADA, _AMPERE),
    "FP8A16": _since(None, _AMPERE, experts=False),
    "NVFP4": _since(_BLACKWELL, _AMPERE),
    "NVFP4A16": _since(None, _AMPERE),
    "MXFP4": _since(None, _AMPERE, experts=False),
    "MXFP4A16": _since(None, _AMPERE, experts=False),
    "MXFP8": _since(_BLACKWELL),
}


def kernel_name(scheme: Scheme) -> str | None:
    """The key of the tables above, or None if no server has a kernel for the scheme."""
    weights, inputs = scheme.number_type, scheme.inputs
    if weights.startswith("int"):
        return _integer_kernel(scheme)
    if weights == "fp8_group":
        return None
    element = weights.partition("_")[0]
    if inputs is None:
        return f"{element.upper()}A16"
    if inputs.number_type == element:
        return element.upper()
    has_fp8_inputs = inputs.number_type.endswith("fp8") and not inputs.static
    return "MXFP4 with FP8 inputs" if element == "mxfp4" and has_fp8_inputs else None


def _integer_kernel(scheme: Scheme) -> str | None:
    inputs, rows = scheme.inputs, NUMBER_TYPES[scheme.number_type].rows_per_scale
    if inputs is None:
        return "integers" if rows == 1 else None
    if inputs.number_type != "int":
        preset = PRESETS["W4AFP8"]
        is_preset = scheme == Scheme(preset.bits, 128, inputs=preset.inputs)
        return "W4AFP8" if is_preset else None
    if scheme.bits == inputs.bits == 8 and scheme.group_size == WHOLE_ROW:
        is_known = inputs.per == ("tensor" if inputs.static else "token")
        return "W8A8" if is_known and scheme.symmetric and rows in (1, ALL_ROWS) else None
    is_known = inputs.per in ("token", "group") and inputs.symmetric and inputs.bits in (4, 8)
    return "integers with integer inputs" if is_known and rows == 1 else None


def server_fault(plan: Plan, kernels: dict[str, Kernel]) -> str | None:
    for scheme in plan.schemes:
        if kernel_name(scheme) not in kernels:
            return f"it has no kernel for {scheme}"
    for scheme in dict.fromkeys(scheme for spec, scheme in plan.quantized if spec.is_expert):
        if not (kernels[kernel_name(scheme) or ""].serves_experts and _scales_agree(scheme)):
            return f"it has no kernel for experts in {scheme}"
    for spec, scheme in plan.quantized:
        height = NUMBER_TYPES[scheme.number_type].rows_per_scale
        if spec.fused_into and height > 1 and spec.shape[0] % height:
            return (
                f"it fuses {spec.name}, whose {spec.shape[0]} rows do not fill blocks of {height}; "
                "use --scheme FP8_DYNAMIC"
            )
    integers = [scheme for scheme in plan.schemes if scheme.number_type == "int"]
    return rules.layer_fault(plan) or rules.group_size_fault(integers)


def _scales_agree(scheme: Scheme) -> bool:
    """Experts at 8 bits have one scale on both sides, or one for each row and each token."""
    if kernel_name(scheme) not in ("FP8", "W8A8") or not scheme.inputs:
        return True
    rows = NUMBER_TYPES[scheme.number_type].rows_per_scale
    return scheme.inputs.per == {ALL_ROWS: "tensor", 1: "token"}.get(rows, "group")


def cards(plan: Plan, kernels: dict[str, Kernel]) -> tuple[str, ...]:
    names = dict.fromkeys(map(kernel_name, plan.schemes))
    return tuple(f"{name} {kernels[name]}" for name in names if name in kernels)
