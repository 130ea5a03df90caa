"""Build a transformers model with no weights in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from bitlathe import hooks
from bitlathe._model.files import ModelFiles
from bitlathe._plugins.selection import Plugins
from bitlathe.errors import BitlatheError, ModelError

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def build_skeleton(
    files: ModelFiles,
    adapters: Plugins,
    *,
    runnable: bool,
    adjust: Callable[[Any], None] = lambda config: None,
) -> Any:
    """Parameters are on the meta device. If `runnable`, computed buffers such as RoPE are real."""
    trust_remote_code = files.access.trust_remote_code
    remote = [name for name in _AUTO_CLASSES if name in files.config.get("auto_map", {})]
    model_type = files.config.get("model_type")
    has_code = bool(files.config.get("auto_map"))
    if model_type not in transformers.CONFIG_MAPPING and not (has_code and trust_remote_code):
        raise ModelError(
            f"{files.name} needs its own Python code: read it, then pass --trust-remote-code."
            if has_code
            else f"transformers {transformers.__version__} does not know the model type "
            f"{model_type!r} of {files.name}: upgrade transformers."
        )
    # A quantized model is what its config says, so that a tensor which it lacks is a fault.
    is_float = "quantization_config" not in files.config
    tensors = (files.specs() if files.has_weights else files.tensors) if is_float else {}
    try:
        with quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(
                files.folder, trust_remote_code=trust_remote_code
            )
            if hasattr(config, "quantization_config"):
                del config.quantization_config
            auto = adapters.call(
                hooks.bitlathe_choose_class,
                config=config,
                files=files.side_files(),
                tensors=tensors.keys(),
            )
            adjust(config)  # only now, since adapters judge the config against the stored tensors
            if not auto:
                auto = (
                    remote[0] if remote and trust_remote_code else _auto_class(files.name, config)
                )
            with _empty_weights(runnable):
                model = getattr(transformers, auto).from_config(
                    config, dtype=torch.float32, trust_remote_code=trust_remote_code
                )
    except BitlatheError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"transformers cannot build {files.name}: {reason}") from error
    return model.eval().requires_grad_(False)


def _auto_class(name: str, config: Any) -> str:
    kind = config.model_type
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    decoder = not config.is_encoder_decoder and (not masked or getattr(config, "is_decoder", False))
    fitting = [auto for auto, classes in _AUTO_CLASSES.items() if kind in classes]
    if not (decoder and fitting):
        raise ModelError(
            f"{name} ({kind}) is not a decoder-only language model, and no adapter in this run "
            "describes it. The `encoders` plugin serves text encoders and encoder-decoders."
        )
    saved = [auto for auto in fitting if _AUTO_CLASSES[auto][kind] in (config.architectures or ())]
    return (saved or fitting)[0]


def _empty_weights(runnable: bool) -> Any:
    if not runnable:
        # Nothing is allocated even briefly, so a model of any size can be planned.
        return torch.device("meta")
    from accelerate import init_empty_weights

    return init_empty_weights(include_buffers=False)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide advice about generation settings and the like, which does not concern quantizing."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    had_bars = transformers.logging.is_progress_bar_enabled()
    if had_bars:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
        transformers.logging.set_verbosity(verbosity)
