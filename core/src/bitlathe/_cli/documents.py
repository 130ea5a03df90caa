"""Plans and results as JSON."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from bitlathe.contracts import Plan, Quality, Result, Runtime


def of_plan(plan: Plan) -> dict[str, Any]:
    groups = defaultdict(list)
    for layer in plan.layers:
        method = plan.recipe.methods[layer.method] if layer.method else plan.recipe
        groups[layer.scheme, layer.scheme and method.algorithm, layer.reason].append(layer.spec)
    return {
        "model": plan.model,
        "recipe": plan.recipe.model_dump(mode="json"),
        "groups": [
            {
                "scheme": scheme and asdict(scheme),
                "algorithm": algorithm,
                "reason": reason,
                "weights": sum(spec.size for spec in specs),
                "layers": [spec.name for spec in specs],
            }
            for (scheme, algorithm, reason), specs in groups.items()
        ],
        "patterns": [{"pattern": rule.pattern, "matches": count} for rule, count in plan.matches],
        "runtimes": of_runtimes(plan.runtimes),
        **{
            name: getattr(plan, name)
            for name in (
                *("tensor_parallel_sizes", "source_bytes", "output_bytes", "bits_per_weight"),
                *(
                    "quantized_share",
                    "peak_memory",
                    "peak_device_memory",
                    "size_advice",
                    "notes",
                    "problems",
                ),
            )
        },
    }


def of_result(result: Result) -> dict[str, Any]:
    return {
        **vars(result),
        "output": str(result.output),
        "plan": of_plan(result.plan),
        "quality": result.quality and of_quality(result.quality),
        "others": [of_result(other) for other in result.others],
    }


def of_quality(quality: Quality) -> dict[str, Any]:
    own = quality.on_own_data and of_quality(quality.on_own_data)
    words = {"verdict": quality.verdict, "ruined": quality.is_ruined}
    return asdict(quality) | {"on_own_data": own} | words


def of_runtimes(runtimes: list[Runtime]) -> list[dict[str, Any]]:
    return [
        {"name": r.name, "loads": not r.refusal, "refusal": r.refusal, "remarks": r.remarks}
        for r in runtimes
    ]
