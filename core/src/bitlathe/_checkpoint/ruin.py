"""Say why a result is ruined."""

from operator import sub

from bitlathe.contracts import Result

_NAMED_LAYERS = 5


def explain_ruin(result: Result) -> str | None:
    """None for a result that is not ruined."""
    quality = result.quality
    if not (quality and quality.is_ruined):
        return None
    if quality.fault:
        return f"{quality.fault[:1].upper()}{quality.fault[1:]}."
    if quality.on_own_data and quality.on_own_data.is_ruined:
        quality = quality.on_own_data
    # The damage is where the hidden state's error leaps, and there in the layers that changed most.
    errors = [0.0, *quality.block_errors.values()]
    leaps = dict(zip(quality.block_errors, map(sub, errors[1:], errors), strict=False))
    layers = result.plan.layout.layers

    def blame(name: str) -> float:
        block = layers[name].block if name in layers else None
        return result.weight_errors[name] * max(leaps.get(block or "", 1), 1e-3)

    worst = sorted(result.weight_errors, key=blame, reverse=True)[:_NAMED_LAYERS]
    named = ", ".join(f"{name} ({result.weight_errors[name]:.0%} off)" for name in worst)
    figures = [f"KL divergence {quality.kl_divergence:.2f}"]
    figures.append(f"the same {quality.choice} {quality.top1_agreement:.1%} of the time")
    if quality.cosine_similarity is not None:
        figures.append(f"cosine {quality.cosine_similarity:.2f}")
    figures += [f"{measure.name.lower()} {measure.value:.0%}" for measure in quality.measures]
    return (
        f"Against {quality.reference}: {', '.join(figures)}. The worst layers: "
        f"{named or 'unknown'}. Quantize again with more bits or smaller groups, or keep those "
        "layers' blocks in float with --ignore."
    )
