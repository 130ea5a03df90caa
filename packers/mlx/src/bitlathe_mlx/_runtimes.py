"""Whether mlx-lm will load a planned checkpoint, and run it as transformers would."""

from bitlathe.contracts import Plan, Runtime
from bitlathe_mlx._config import rope_of, sliding_period

_ANY_ROPE = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
# The model types that the tests run in it, and the kinds of RoPE that it reads for each.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma3_text"), _ANY_ROPE),
    **dict.fromkeys(("granite", "granitemoe"), _ANY_ROPE),
    **dict.fromkeys(("mixtral", "qwen3_moe", "gemma2", "granitemoehybrid"), ("default",)),
    "phi3": ("default", "longrope"),
}


def mlx_lm(plan: Plan) -> Runtime:
    config, remarks = plan.layout.model.config, []
    window = getattr(config, "sliding_window", None)
    if window and config.model_type != "gemma3_text" and window < config.max_position_embeddings:
        remarks.append(f"it slides no window, so it is exact only within {window} tokens")
    if rope_of(config).get("rope_type") == "longrope":
        remarks.append("it takes LongRoPE's factors for long texts at every length")
    usage = "mlx_lm.generate --model {shell_folder} --prompt Hello"
    return Runtime("mlx-lm", _fault(plan), usage, tuple(remarks))


def _fault(plan: Plan) -> str | None:
    config = plan.layout.model.config
    kind, layer_types = config.model_type, getattr(config, "layer_types", None) or []
    if plan.layout.task:
        return "it loads only decoders with an output layer"
    if kind not in FAMILIES:
        return f"it is not known to load the model type {kind} (it is for {', '.join(FAMILIES)})"
    if (rope := rope_of(config).get("rope_type", "default")) not in FAMILIES[kind]:
        return f"it ignores the RoPE scaling {rope} of a {kind} model"
    if kind == "gemma2" and not plan.layout.is_tied:
        return "it needs Gemma 2's output layer tied"
    if kind == "gemma3_text":
        period = sliding_period(config)
        if any(
            (own == "full_attention") != (n % period == 0) for n, own in enumerate(layer_types, 1)
        ):
            return "it needs sliding windows that recur regularly"
    if kind == "granitemoehybrid" and any("mamba" in name for name in plan.layout.layers):
        return "it is not known to load Mamba layers"
    if conflicts := plan.fused_conflicts:
        return f"the experts {next(iter(conflicts))} differ in scheme"
    return (
        f"it takes no extra tensor, such as {plan.layout.unloaded[0]}"
        if plan.layout.unloaded
        else None
    )
