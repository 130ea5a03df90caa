"""Tokenize rows and pack them into sequences of one length."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._data.chats import fields_left_out, render_chat
from bitlathe._data.sources import read_rows
from bitlathe._model.model import Model
from bitlathe._model.tokenizer import load_processor, load_tokenizer
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import DataSource, Row
from bitlathe.errors import DataError

Batch = dict[str, Tensor]
"""The keyword arguments of one forward pass."""

_FIRST_CHARACTERS = 1 << 16
# Cutting a text may change its last tokens, so these wait until more of it has been read.
_UNSETTLED_TOKENS = 1024


class Encoder:
    def __init__(self, model: Model, plugins: Plugins) -> None:
        self._model, self._plugins = model, plugins
        self._vocabulary = model.skeleton.get_input_embeddings().weight.shape[0]
        self._told: set[str] = set()

    def sequences(self, source: DataSource, length: int) -> Iterator[Batch]:
        """Rows run on into each other, so short ones are never lost. Some rows stand alone."""
        pending: list[int] = []
        count = 0
        for row in read_rows(source, self._plugins):
            if alone := self._alone(row, length):
                count += 1
                yield alone
                continue
            for token in row.token_ids or self._tokenize(row):
                if not 0 <= token < self._vocabulary:
                    raise DataError(
                        f"{source} gives token ids outside the model's vocabulary of "
                        f"{self._vocabulary}: they come from another tokenizer."
                    )
                if not pending and not row.token_ids:
                    pending += self._opening
                pending.append(token)
                if len(pending) == length:
                    count += 1
                    yield self._framed(pending)
                    pending = []
        if len(pending) > 1:
            yield self._framed(pending)
        elif not count:
            raise DataError(f"There is no text in {source}.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._model.files)

    @cached_property
    def _processor(self) -> Any:
        return load_processor(self._model.files)

    @cached_property
    def _opening(self) -> list[int]:
        """The BOS token, if this model's sequences start with one."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a").input_ids[:1] == [bos] else []

    def _tokenize(self, row: Row) -> Iterator[int]:
        """A long text is tokenized from its start, twice as far each time that more is taken."""
        text = self._render(row) if row.messages else row.text
        if not text:
            return
        taken, characters = 0, _FIRST_CHARACTERS
        while characters < len(text):
            settled = self._encode(text[:characters])[taken:-_UNSETTLED_TOKENS]
            yield from settled
            taken += len(settled)
            characters *= 2
        ids = self._encode(text)
        yield from ids[taken:]
        end = self.tokenizer.eos_token_id
        if not (row.continues or end is None or end in ids[-2:]):
            yield end

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        while self._opening and ids[:1] == self._opening:
            ids = ids[1:]
        return ids

    def _render(self, row: Row) -> str:
        if not self.tokenizer.chat_template:
            self._tell("The model has no chat template, so chats are read as text.")
        text, left_out = render_chat(self.tokenizer, row)
        for part in left_out:
            self._tell(f"The model's chat template leaves out {part}.")
        return text

    def _alone(self, row: Row, length: int) -> Batch | None:
        if row.images:
            return self._with_images(row)
        layout, encoded = self._model.layout, None
        if layout.task:
            encoded = self._plugins.call(
                hooks.bitlathe_encode_row,
                row=row,
                layout=layout,
                tokenizer=self.tokenizer,
                processor=lambda: self._processor,
                length=length,
            )
        if not encoded and row.audio is not None:
            self._tell("The model takes no audio, so only what it says is read.")
        return encoded

    def _framed(self, ids: list[int]) -> Batch:
        if not (layout := self._model.layout).task:
            return {"input_ids": torch.tensor([ids])}
        hook = hooks.bitlathe_frame_tokens
        return self._plugins.call(hook, ids=ids, layout=layout, tokenizer=self.tokenizer)

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._plugins.notice(message)

    def _with_images(self, row: Row) -> Batch:
        encoded = self._plugins.call(
            hooks.bitlathe_encode_images,
            messages=row.messages,
            images=row.images,
            processor=lambda: self._processor,
            notice=self._plugins.notice,
        )
        if encoded is None:
            raise DataError("The data holds images, and no installed adapter reads them.")
        for part in fields_left_out(row.messages, self.tokenizer.decode(encoded["input_ids"][0])):
            self._tell(f"The model's chat template leaves out {part}.")
        return encoded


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
    return sum(
        t.numel() for batch in batches for name, t in batch.items() if name.endswith("input_ids")
    )


def digest(sequences: Iterable[Batch]) -> str:
    hashed = hashlib.sha256()
    for sequence in sequences:
        for _, tensor in sorted(sequence.items()):
            hashed.update(tensor.contiguous().view(torch.uint8).numpy().tobytes())
    return f"sha256:{hashed.hexdigest()}"
