import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor, nn

from bitlathe.contracts import Layout
from bitlathe.errors import DataError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_multimodal._projectors import find_projectors

_LANGUAGE_BLOCKS = re.compile(
    r"(^|\.)(language_model|text_model|text_decoder|llm|thinker\.model)"
    r"(\.(model|decoder|transformer))*\.(layers|h|blocks)$"
)
_OTHER_MODALITY = re.compile(r"_moe_gen(\.|$)")


@dataclass(eq=False)
class Multimodal:
    options: Options

    @hookimpl
    def bitlathe_describe_model(self, layout: Layout) -> None:
        for name, module in layout.model.named_modules():
            if isinstance(module, nn.ModuleList) and _LANGUAGE_BLOCKS.search(name):
                layout.blocks = [f"{name}.{index}" for index in range(len(module))]
                # A source may be saved in either spelling, and recipes use both.
                layout.block_list_aliases += [
                    spelling.replace("model.language_model.", "language_model.model.")
                    for spelling in layout.block_lists
                ]
                language_model = name.rpartition(".")[0] + "."
                for layer in layout.layers.values():
                    if not layer.name.startswith(language_model) and layer.name != layout.head:
                        layer.float_reason = "part of a tower or projector"
                layout.projectors = find_projectors(layout, language_model)
                break
        for layer in layout.layers.values():
            if _OTHER_MODALITY.search(layer.name):
                layer.float_reason = "a generation branch that calibration never reaches"

    @hookimpl
    def bitlathe_encode_images(
        self, messages: list[dict[str, Any]], images: list[Any], processor: Callable[[], Any]
    ) -> dict[str, Tensor]:
        loaded = processor()
        if not hasattr(loaded, "image_processor"):
            raise DataError("The data holds images, and this model takes none.")
        if not loaded.chat_template:
            raise DataError("The model has no chat template to say where images go: use text rows.")
        text = loaded.apply_chat_template(_with_markers(messages, len(images)), tokenize=False)
        has_bos = bool(loaded.tokenizer.bos_token) and text.startswith(loaded.tokenizer.bos_token)
        encoded = loaded(
            text=[text],
            images=[[_open(image) for image in images]],
            add_special_tokens=not has_bos,
            return_tensors="pt",
        )
        return {name: value for name, value in encoded.items() if isinstance(value, Tensor)}


def _with_markers(messages: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Messages as lists of parts. Images that have no place yet open the first user turn."""
    turns = [{**message, "content": _parts(message["content"])} for message in messages]
    places = sum(part["type"] == "image" for turn in turns for part in turn["content"])
    if places not in (0, count):
        raise DataError(f"A row has {count} images, and places for {places} in its messages.")
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    first["content"] = [{"type": "image"}] * (count - places) + first["content"]
    return turns


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return content
    pieces = filter(None, re.split("(<image>)", content))
    return [{"type": "image"} if p == "<image>" else {"type": "text", "text": p} for p in pieces]


def _open(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            return ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, AttributeError, Image.DecompressionBombError) as error:
        name = "given as bytes" if isinstance(image, bytes) else image
        raise DataError(f"Cannot read the image {name} (local files only): {error}") from error
