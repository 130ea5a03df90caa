"""Which runtimes load a GPTQ checkpoint."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from bitlathe.contracts import Plan, Runtime
from bitlathe_auto_gptq._config import relative_name
from bitlathe_auto_gptq.dialect import zero_offset
from bitlathe_serving import loading, rules
from bitlathe_serving.loading import Fault, loud, silent

_KINDS = ("Linear", "Conv1D")
_AUTO_ROUND = "quantization_config=AutoRoundConfig()"


def check_runtimes(plan: Plan, config: Mapping[str, Any]) -> list[Runtime]:
    transformers = loading.runtime(plan, _gptqmodel(plan), "gptqmodel optimum")
    if _needs_auto_round(plan, config):
        transformers = loading.through_auto_round(plan, None, "auto-round", _AUTO_ROUND)
    return [transformers, rules.vllm(_vllm(plan)), rules.sglang(_sglang(plan))]


def transformers_fault(plan: Plan, config: Mapping[str, Any]) -> Fault | None:
    return None if _needs_auto_round(plan, config) else _gptqmodel(plan)


def stop_gptqmodel(plan: Plan, config: Mapping[str, Any]) -> dict[str, str]:
    """Keys for the config that fail a plain load, where only auto-round's would be right."""
    fault = _gptqmodel(plan)
    if not (fault and fault.is_silent and _needs_auto_round(plan, config)):
        return {}
    # Only transformers' GPTQConfig checks this key, and it quotes the text in its error.
    return {"dataset": f"a checkpoint that needs from_pretrained(..., {_AUTO_ROUND})."}


def _gptqmodel(plan: Plan) -> Fault | None:
    specs, by_name = [spec for spec, _ in plan.quantized], defaultdict(set)
    for layer in plan.layers:
        if layer.spec.block:
            by_name[relative_name(layer.spec)].add(layer.scheme)
    if any(spec.is_expert for spec in specs):
        return silent("it does not load packed experts through GPTQModel")
    if plan.quantizes_head or any(spec.float_reason for spec in specs):
        return silent("it does not load a packed output layer or router through GPTQModel")
    # It looks among attributes, which the items of a Sequential are not, for two exact classes.
    if missed := [s for s in specs if s.kind not in _KINDS or s.name.split(".")[-1].isdigit()]:
        return silent(f"through GPTQModel it does not replace layers like {missed[0].name}")
    if len(plan.schemes) > 1 or any(len(schemes) > 1 for schemes in by_name.values()):
        return silent("through GPTQModel it needs one scheme, on the same layers in every block")
    if any(spec.kind == "Conv1D" for spec in specs) and rules.setup_fault(plan):
        return loud("it fails to set up Conv1D models through GPTQModel")
    if fault := loud(rules.setup_fault(plan)) or loading.weight_reading_fault(plan):
        return fault
    if plan.main_scheme.group_size not in (-1, 16, 32, 64, 128, 256, 512, 1024):
        return loud("GPTQModel needs a group size of -1, or a power of two from 16 to 1024")
    if _breaks_cpu_kernel(plan):
        return loud("on a CPU, GPTQModel's 4-bit kernel needs --group-size 32, 64 or 128")
    return None


def _breaks_cpu_kernel(plan: Plan) -> bool:
    """GPTQModel gives torch's int4 kernel groups of 16 and whole rows, which torch refuses."""
    scheme = plan.main_scheme
    widths = {scheme.group_width(spec.shape[1]) for spec, _ in plan.quantized}
    return scheme.bits == 4 and scheme.group_size in (-1, 16) and not widths <= {32, 64, 128, 256}


def _needs_auto_round(plan: Plan, config: Mapping[str, Any]) -> bool:
    """Whether GPTQModel fails on the checkpoint, and auto-round reads it."""
    if not _gptqmodel(plan) or plan.regroups or not zero_offset(config):
        return False
    is_plain = all(spec.kind in _KINDS and scheme.symmetric for spec, scheme in plan.quantized)
    return is_plain and not loading.auto_round_fault(plan)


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
