"""Whether mlx-lm will load a planned checkpoint, and run it as transformers would."""

from typing import Any

from bitlathe.contracts import Layout, Plan, Runtime
from bitlathe_mlx._families import FAMILIES, head_size
from bitlathe_mlx._rope import FULL, SLIDING, rope_fault, sliding_period


def mlx_lm(plan: Plan) -> Runtime:
    usage = "mlx_lm.generate --model {shell_folder} --prompt Hello"
    return Runtime("mlx-lm", _fault(plan), usage, _remarks(plan.layout.model.config))


def _remarks(config: Any) -> tuple[str, ...]:
    if config.model_type not in FAMILIES or config.model_type == "gemma3_text":
        return ()
    window = getattr(config, "sliding_window", None)
    slides = SLIDING in (getattr(config, "layer_types", None) or [SLIDING])
    if window and slides and window < config.max_position_embeddings:
        return (f"it slides no window, so it is exact only within {window} tokens",)
    return ()


def _fault(plan: Plan) -> str | None:
    if fault := _model_fault(plan.layout):
        return f"{fault}, so use another --format"
    if conflicts := plan.fused_conflicts:
        return f"the experts {next(iter(conflicts))} differ in scheme"
    return None


def _model_fault(layout: Layout) -> str | None:
    config = layout.model.config
    kind = config.model_type
    if layout.task or not getattr(config, "is_causal", True):
        return "it loads only decoders with an output layer"
    if not (family := FAMILIES.get(kind)):
        return f"it is not known to load the model type {kind} (it is for {', '.join(FAMILIES)})"
    for key, harmless in family.needs.items():
        if (value := getattr(config, key, None)) not in harmless:
            return f"it cannot run a {kind} model whose {key} is {value}"
    is_split_evenly = head_size(config) * config.num_attention_heads == config.hidden_size
    if not (family.reads_head_dim or is_split_evenly):
        return f"it cannot run a {kind} model whose head_dim is not its width over its heads"
    if fault := rope_fault(config, family.rope_types) or _family_fault(layout):
        return fault
    return f"it takes no extra tensor, such as {layout.unloaded[0]}" if layout.unloaded else None


def _family_fault(layout: Layout) -> str | None:
    config = layout.model.config
    if config.model_type == "gemma2":
        if not layout.is_tied:
            return "it needs Gemma 2's output layer tied"
        if not (config.attn_logit_softcapping and config.final_logit_softcapping):
            return "it needs both of Gemma 2's soft caps"
    if config.model_type == "gemma3_text":
        period, depth = sliding_period(config), config.num_hidden_layers
        regular = [SLIDING if (n + 1) % period else FULL for n in range(depth)]
        if config.layer_types != regular or period > depth:
            return "it needs layers of full attention that recur regularly"
    if config.model_type == "granitemoehybrid" and set(config.layer_types) != {FULL}:
        return "it is not known to load Mamba layers"
    return None
