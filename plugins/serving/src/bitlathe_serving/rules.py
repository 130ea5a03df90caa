"""What vLLM and SGLang refuse in any format, as read from their source. Packers share it."""

from collections.abc import Iterable

from bitlathe.contracts import Plan, Runtime, Scheme
from bitlathe.manifest import WHOLE_ROW

__all__ = ["group_size_fault", "layer_fault", "sglang", "vllm"]

_KERNEL_GROUP_SIZES = (WHOLE_ROW, 32, 64, 128)


def layer_fault(plan: Plan) -> str | None:
    """Why a server would refuse the choice of quantized layers."""
    specs = [spec for spec, _ in plan.quantized]
    if conflicts := plan.fused_conflicts:
        return f"the layers fused into {next(iter(conflicts))} differ in scheme"
    if any(spec.float_reason and spec.block for spec in specs):
        return "it expects routers and the like in float"
    if any(spec.is_expert and spec.bias for spec in specs):
        return "it is not known to load packed experts that have biases"
    return None


def group_size_fault(schemes: Iterable[Scheme]) -> str | None:
    """Why the GPU kernels that runtimes have in common would refuse these schemes."""
    if any(scheme.group_size not in _KERNEL_GROUP_SIZES for scheme in schemes):
        return "its kernels need a group size of -1, 32, 64 or 128"
    return None


def vllm(refusal: str | None) -> Runtime:
    return Runtime("vLLM", refusal, "vllm serve {shell_folder}")


def sglang(refusal: str | None) -> Runtime:
    return Runtime("SGLang", refusal, "python -m sglang.launch_server --model-path {shell_folder}")
