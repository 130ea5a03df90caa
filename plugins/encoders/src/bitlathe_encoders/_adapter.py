from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitlathe.contracts import Layout, Prediction, Row
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_encoders import _inputs as inputs
from bitlathe_encoders import _tasks as tasks
from bitlathe_encoders._outputs import join_span_logits, predictions


@dataclass(eq=False)
class Encoders:
    options: Options

    @hookimpl(trylast=True)
    def bitlathe_choose_class(
        self, config: Any, files: Sequence[str], tensors: Collection[str]
    ) -> str | None:
        task = tasks.task_of_files(config, files, tensors)
        return task.auto_class if task else None

    @hookimpl
    def bitlathe_describe_model(self, layout: Layout) -> None:
        model, config = layout.model, layout.model.config
        task = tasks.task_of_class(type(model).__name__, config)
        if (
            getattr(config, "auto_map", {})
            .get("AutoModel", "")
            .endswith(f".{type(model).__name__}")
        ):
            task = None if layout.head else tasks.EMBEDDING
        if task is None or (task is tasks.FILLING_IN and getattr(config, "is_decoder", False)):
            return
        if task.reads_text and model.main_input_name != "input_ids":
            raise ModelError(f"{type(model).__name__} is no language model: it reads no tokens.")
        layout.task = task
        if task is tasks.ANSWERING:
            model.register_forward_hook(join_span_logits)
        if hasattr(model.base_model, "encoder") and hasattr(model.base_model, "decoder"):
            layout.blocks = [*_stack(model, "encoder"), *_stack(model, "decoder")]
        if len(layout.blocks) < getattr(config, "num_hidden_layers", 0):
            raise ModelError(
                f"{type(model).__name__} runs one block many times, which is not served."
            )
        if getattr(model, "pooler", None) and "pooler.dense.weight" not in layout.sources:
            model.pooler = None  # embedding models do not use it, and some are saved without it
            layout.layers.pop("pooler.dense", None)
        for layer in layout.layers.values():
            # Such as T5's last layer of each block, whose weight the model's own code reads.
            if layer.name.rpartition(".")[2] in (model._keep_in_fp32_modules or ()):
                layer.float_reason = "kept in float32 by transformers"
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = -1  # without one, a decoder's classifier refuses a batch

    @hookimpl
    def bitlathe_encode_row(
        self, row: Row, layout: Layout, tokenizer: Any, processor: Callable[[], Any], length: int
    ) -> inputs.Batch | None:
        if layout.task is tasks.SPEECH_TO_TEXT:
            is_blank = row.audio is None and not (row.text or row.messages or row.token_ids)
            return None if is_blank else inputs.speech(row, processor(), length)
        if layout.task is tasks.TEXT_TO_TEXT:
            return inputs.exchange(row, layout.model.config, tokenizer, length)
        return None

    @hookimpl
    def bitlathe_frame_tokens(self, ids: list[int], layout: Layout, tokenizer: Any) -> inputs.Batch:
        assert layout.task
        return inputs.frame(ids, layout.task, layout.model.config, tokenizer)

    @hookimpl
    def bitlathe_predict(
        self, outputs: Iterable[tuple[inputs.Batch, Tensor]], layout: Layout, folder: Path
    ) -> Iterable[Prediction]:
        assert layout.task
        return predictions(outputs, layout.task, folder)


def _stack(model: Any, half: str) -> list[str]:
    """The blocks of the encoder or of the decoder."""
    owner = getattr(model.base_model, half)
    lists = [child for child in owner.children() if isinstance(child, nn.ModuleList)]
    if not lists:
        raise ModelError(f"The {half} of {type(model).__name__} has no list of blocks.")
    blocks = max(lists, key=lambda own: sum(p.numel() for p in own.parameters()))
    name = next(name for name, module in model.named_modules() if module is blocks)
    return [f"{name}.{index}" for index in range(len(blocks))]
