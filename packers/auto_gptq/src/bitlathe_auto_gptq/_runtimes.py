"""Which runtimes load a GPTQ checkpoint."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from bitlathe.contracts import Plan, Runtime
from bitlathe_auto_gptq._config import relative_name
from bitlathe_auto_gptq.dialect import zero_offset
from bitlathe_serving import rules


def check_runtimes(plan: Plan, config: Mapping[str, Any]) -> list[Runtime]:
    refusal = _gptqmodel(plan)
    transformers = Runtime.transformers(plan, refusal, "gptqmodel optimum")
    if refusal and not plan.regroups and zero_offset(config) and _auto_round_reads(plan):
        transformers = Runtime.transformers(plan, None, "auto-round", "AutoRoundConfig()")
    return [transformers, rules.vllm(_vllm(plan)), rules.sglang(_sglang(plan))]


def _gptqmodel(plan: Plan) -> str | None:
    by_name = defaultdict(set)
    for layer in plan.layers:
        if layer.spec.block:
            by_name[relative_name(layer.spec)].add(layer.scheme)
    if any(spec.is_expert for spec, _ in plan.quantized):
        return "it does not load packed experts through GPTQModel"
    if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
        return "it fails to set up Conv1D models through GPTQModel"
    if plan.quantizes_head or any(spec.float_reason for spec, _ in plan.quantized):
        return "it does not load a packed output layer or router through GPTQModel"
    if len(plan.schemes) > 1 or any(len(schemes) > 1 for schemes in by_name.values()):
        return "through GPTQModel it needs one scheme, on the same layers in every block"
    if plan.main_scheme.group_size not in (-1, 16, 32, 64, 128, 256, 512, 1024):
        return "GPTQModel needs a group size of -1, or a power of two from 16 to 1024"
    if _breaks_cpu_kernel(plan):
        return "on a CPU, GPTQModel's 4-bit kernel needs --group-size 32, 64 or 128"
    return None


def _breaks_cpu_kernel(plan: Plan) -> bool:
    """GPTQModel gives torch's int4 kernel groups of 16 and whole rows, which torch refuses."""
    scheme = plan.main_scheme
    widths = {scheme.group_width(spec.shape[1]) for spec, _ in plan.quantized}
    return scheme.bits == 4 and scheme.group_size in (-1, 16) and not widths <= {32, 64, 128, 256}


def _auto_round_reads(plan: Plan) -> bool:
    plain = all(spec.kind in ("Linear", "Conv1D") for spec, _ in plan.quantized)
    if rules.own_experts_fault(plan):
        return False
    return plain and all(scheme.symmetric for scheme in plan.schemes)


def _kernel_fault(plan: Plan) -> str | None:
    if any(scheme.bits not in (4, 8) or not scheme.symmetric for scheme in plan.schemes):
        return "it loads this format only at 4 or 8 bits, symmetric"
    return rules.group_size_fault(plan.schemes) or rules.layer_fault(plan)


def _vllm(plan: Plan) -> str | None:
    if fault := _kernel_fault(plan):
        return fault
    # Last, so that the advice is given only where it is enough.
    return "it refuses dynamic act-order; --actorder static is portable" if plan.regroups else None


def _sglang(plan: Plan) -> str | None:
    fault = _kernel_fault(plan) or rules.sglang_expert_fault(plan, keeps_names=False)
    experts = {layer.scheme for layer in plan.layers if layer.spec.is_expert}
    if not fault and experts - {plan.main_scheme}:
        return "in this format it gives all experts the main scheme"
    return fault or rules.marlin_fault(plan, plan.schemes, tiles=[(64, 128)])
