"""Tokenize rows and pack them into sequences of one length."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
import transformers
from torch import Tensor

from bitlathe._data.files import Passage
from bitlathe._data.rows import Row
from bitlathe._data.sources import DataSource
from bitlathe._model.model import Model
from bitlathe._model.skeleton import quiet_transformers
from bitlathe._plugins.selection import Plugins
from bitlathe.errors import DataError, ModelError

Batch = dict[str, Tensor]
"""The keyword arguments of one forward pass."""


class Encoder:
    def __init__(self, model: Model, plugins: Plugins, trust_remote_code: bool) -> None:
        self._model, self._plugins, self._trust = model, plugins, trust_remote_code
        self._vocabulary = model.skeleton.get_input_embeddings().weight.shape[0]
        self._told_of_template = False

    def sequences(self, source: DataSource, length: int) -> Iterator[Batch]:
        """Rows run on into each other, so short ones are never lost. An image row stands alone."""
        pending: list[int] = []
        count = 0
        for row in source.rows(self._plugins.notice):
            if row.images:
                count += 1
                yield self._with_images(row)
                continue
            ids = row.token_ids or self._tokenize(row)
            if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
                raise DataError(
                    f"{source} gives token ids outside the model's vocabulary of "
                    f"{self._vocabulary}: they come from another tokenizer."
                )
            position = 0
            while position < len(ids):
                if not pending and not row.token_ids:
                    pending += self._opening
                room = length - len(pending)
                pending += ids[position : position + room]
                position += room
                if len(pending) == length:
                    count += 1
                    yield {"input_ids": torch.tensor([pending])}
                    pending = []
        if len(pending) > 1:
            yield {"input_ids": torch.tensor([pending])}
        elif not count:
            raise DataError(f"There is no text in {source}.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._model.files, self._trust)

    @cached_property
    def _processor(self) -> Any:
        return _load("AutoProcessor", self._model.files, self._trust)

    @cached_property
    def _opening(self) -> list[int]:
        """The BOS token, if this model's sequences start with one."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a").input_ids[:1] == [bos] else []

    def _tokenize(self, row: Row) -> list[int]:
        text = self.render(row.messages) if row.messages else row.text
        if not text:
            return []
        ids: list[int] = self.tokenizer(
            str(text), add_special_tokens=False, verbose=False
        ).input_ids
        while self._opening and ids[:1] == self._opening:
            ids = ids[1:]
        end = self.tokenizer.eos_token_id
        is_open = isinstance(text, Passage) or end is None or end in ids[-2:]
        return ids if is_open else [*ids, end]

    def render(self, messages: list[dict[str, Any]], open_reply: bool = False) -> str:
        plain = [{**message, "content": _text_of(message["content"])} for message in messages]
        if not self.tokenizer.chat_template:
            if not self._told_of_template:
                self._plugins.notice("The model has no chat template, so chats are read as text.")
                self._told_of_template = True
            return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in plain)
        # A multimodal template may read only lists of parts, and drop a plain string.
        in_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in plain]
        reason = "it leaves out the messages' text"
        for form in (plain, in_parts):
            try:
                text: str = self.tokenizer.apply_chat_template(
                    form, tokenize=False, add_generation_prompt=open_reply
                )
            except Exception as error:
                reason = str(error)
                continue
            if any(turn["content"].strip()[-20:] in text for turn in plain if turn["content"]):
                return text
        raise DataError(f"The model's chat template refuses a row: {reason}")

    def _with_images(self, row: Row) -> Batch:
        encoded: Batch | None = self._plugins.call(
            "encode_images",
            messages=row.messages,
            images=row.images,
            processor=lambda: self._processor,
        )
        if encoded is None:
            raise DataError("The data holds images, and no installed adapter reads them.")
        return encoded


def load_tokenizer(files: Any, trust_remote_code: bool) -> Any:
    tokenizer = _load("AutoTokenizer", files, trust_remote_code)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ModelError(f"{files.name} has no tokenizer files: add them, or give input_ids rows.")
    return tokenizer


def _load(auto_class: str, files: Any, trust_remote_code: bool) -> Any:
    try:
        with quiet_transformers():
            return getattr(transformers, auto_class).from_pretrained(
                files.folder, trust_remote_code=trust_remote_code
            )
    except Exception as error:
        what, reason = auto_class.removeprefix("Auto").lower(), " ".join(str(error).split())
        raise ModelError(f"Cannot load the {what} of {files.name}: {reason:.300}") from error


def _text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] == "image" for part in content):
        raise DataError("A message has a place for an image, but its row holds none.")
    return "".join(str(part.get("text", "")) for part in content)


def stack(sequences: list[Batch], batch_size: int) -> list[Batch]:
    """Batch neighbouring text sequences of equal length."""
    batches: list[Batch] = []
    for shape, run in groupby(sequences, lambda s: s["input_ids"].shape if len(s) == 1 else None):
        if shape is None:
            batches += run
        else:
            ids = torch.cat([sequence["input_ids"] for sequence in run])
            batches += [{"input_ids": part} for part in ids.split(batch_size)]
    return batches


def count_tokens(batches: Iterable[Batch]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def digest(sequences: Iterable[Batch]) -> str:
    hashed = hashlib.sha256()
    for sequence in sequences:
        for _, tensor in sorted(sequence.items()):
            hashed.update(tensor.contiguous().view(torch.uint8).numpy().tobytes())
    return f"sha256:{hashed.hexdigest()}"
