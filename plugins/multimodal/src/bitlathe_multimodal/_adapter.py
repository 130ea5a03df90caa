import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor, nn

from bitlathe.contracts import Layout
from bitlathe.errors import DataError, RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_multimodal import MultimodalOptions
from bitlathe_multimodal._projectors import find_projectors

_LANGUAGE_BLOCKS = re.compile(
    r"(^|\.)(language_model|text_model|text_decoder|llm|thinker\.model)"
    r"(\.(model|decoder|transformer))*\.(layers|h|blocks)$"
)
_OTHER_MODALITY = re.compile(r"_moe_gen(\.|$)")


@dataclass(eq=False)
class Multimodal:
    options: MultimodalOptions
    _is_first_image: bool = True

    @hookimpl
    def bitlathe_describe_model(self, layout: Layout) -> None:
        if self.options.image_size and not hasattr(layout.model.config, "vision_config"):
            raise RecipeError("This model takes no images, so --image-size has no effect.")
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
        self,
        messages: list[dict[str, Any]],
        images: list[Any],
        processor: Callable[[], Any],
        notice: Callable[[str], None],
    ) -> dict[str, Tensor]:
        loaded = processor()
        if not hasattr(loaded, "image_processor"):
            raise DataError("The data holds images, and this model takes none.")
        if not loaded.chat_template:
            raise DataError("The model has no chat template to say where images go: use text rows.")
        text = loaded.apply_chat_template(_with_markers(messages, len(images)), tokenize=False)
        opened, size = [_open(image) for image in images], self.options.image_size
        encoded = _encode(loaded, text, opened, size)
        if self._is_first_image:
            self._is_first_image = False
            length = encoded["input_ids"].numel()
            is_shrunk = size and size < max(max(image.size) for image in opened)
            if is_shrunk and length == _encode(loaded, text, opened, None)["input_ids"].numel():
                notice(
                    "--image-size saves no tokens on the first row, as the model resizes images."
                )
            own = length - len(loaded.tokenizer(text).input_ids) + len(images)
            notice(
                f"A row with images is one sequence, whatever --seqlen. The first has {length:,} "
                f"tokens, and about {own:,} of them stand for images: see --image-size."
            )
        return encoded


def _encode(
    processor: Any, text: str, images: list[Image.Image], size: int | None
) -> dict[str, Tensor]:
    bos, options = processor.tokenizer.bos_token, {}
    if size:
        images = [ImageOps.contain(i, (size, size)) if max(i.size) > size else i for i in images]
        # Such a processor would scale every image up to its own longest edge again.
        if dict(getattr(processor.image_processor, "size", None) or {}).keys() == {"longest_edge"}:
            options["size"] = {"longest_edge": size}
    encoded = processor(
        text=[text],
        images=[images],
        add_special_tokens=not (bos and text.startswith(bos)),
        return_tensors="pt",
        **options,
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
