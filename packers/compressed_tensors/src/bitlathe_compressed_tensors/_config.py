"""Declare a plan's layers, and say who will load the result."""

from collections import defaultdict
from typing import Any

from bitlathe.contracts import Plan, Runtime, Scheme
from bitlathe_serving import rules


def write_config(plan: Plan) -> dict[str, Any]:
    """The groups are disjoint by name, because readers disagree about precedence."""
    main, experts = plan.main_scheme, _expert_schemes(plan)
    # transformers gives all experts the scheme of the first group that has a regex for them.
    by_regex = len(experts) == 1 and None not in experts
    targets: dict[Scheme, list[str]] = defaultdict(list)
    ignore = list(plan.layout.unloaded)
    for layer in plan.layers:
        if layer.scheme is None:
            ignore += layer.spec.spellings
        elif layer.spec.is_expert and by_regex:
            targets[layer.scheme].append(r"re:.*\.experts\.\d+\..*")
        elif layer.scheme != main or layer.spec.kind != "Linear" or not layer.spec.block:
            targets[layer.scheme] += layer.spec.spellings
    targets[main] = ["Linear", *targets.pop(main, [])]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": list(dict.fromkeys(names)), "weights": _weights(scheme)}
            for number, (scheme, names) in enumerate(targets.items())
        },
        "ignore": ignore,
    }


def _weights(scheme: Scheme) -> dict[str, Any]:
    grouped = scheme.group_size != -1
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.symmetric,
        "strategy": "group" if grouped else "channel",
        "group_size": scheme.group_size if grouped else None,
    }


def _expert_schemes(plan: Plan) -> set[Scheme | None]:
    return {layer.scheme for layer in plan.layers if layer.spec.is_expert}


def check_runtimes(plan: Plan) -> list[Runtime]:
    """vLLM's and SGLang's rules are read from their source."""
    everyone = None
    if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
        everyone = f"compressed-tensors does not handle Conv1D layers; {_use_auto_round(plan)}"
    elif plan.regroups:
        everyone = "compressed-tensors no longer accepts dynamic act-order"
    servers = everyone or rules.layer_fault(plan) or rules.group_size_fault(plan.schemes)
    narrow = any(scheme.bits not in (4, 8) for scheme in plan.schemes)
    # `device_map` needs accelerate, which compressed-tensors does not bring with it.
    packages = "compressed-tensors accelerate"
    return [
        Runtime.transformers(plan, everyone or _transformers(plan), packages),
        rules.vllm(servers),
        rules.sglang(servers or ("it loads this format only at 4 or 8 bits" if narrow else None)),
    ]


def _use_auto_round(plan: Plan) -> str:
    fits = all(scheme.bits in (2, 3, 4, 8) for scheme in plan.schemes)
    return "use --format auto_round" + ("" if fits else " with --bits 2, 3, 4 or 8")


def _transformers(plan: Plan) -> str | None:
    schemes = _expert_schemes(plan)
    if any(spec.float_reason and spec.kind != "Linear" for spec, _ in plan.quantized):
        return "it does not load a packed router"
    if not any(schemes):
        merged = any(layer.spec.is_expert and layer.spec.source_name for layer in plan.layers)
        return "it cannot merge float experts in this format" if merged else None
    if any(spec.is_expert and not spec.source_name for spec, _ in plan.quantized):
        return f"it cannot merge packed experts of a model stored fused; {_use_auto_round(plan)}"
    if len(schemes) > 1 or not all(scheme and scheme.symmetric for scheme in schemes):
        return "it needs one symmetric scheme for all experts"
    return None
