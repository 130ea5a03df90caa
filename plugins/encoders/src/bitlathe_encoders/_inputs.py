"""Turn text and audio into the inputs that each task meets in use."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlathe.contracts import Row, Task
from bitlathe.errors import DataError
from bitlathe_encoders import _tasks as tasks

Batch = dict[str, Tensor]
_PASSAGES, _SHORTEST_PASSAGE = 4, 8
_ONE_MASKED_IN = 7


def frame(ids: list[int], task: Task, config: Any, tokenizer: Any) -> Batch:
    if task is tasks.TEXT_TO_TEXT:  # the decoder goes on with the encoder's text
        half = len(ids) // 2
        first, second = (_text(part, tokenizer) for part in (ids[:half], ids[half:]))
        return _pair(first, second, config, tokenizer, len(ids))
    count = min(max(len(ids) // _SHORTEST_PASSAGE, 1), _PASSAGES)
    length = len(ids) // count
    passages = [_text(ids[n * length : (n + 1) * length], tokenizer) for n in range(count)]
    if task in (tasks.RERANKING, tasks.ANSWERING):  # the query comes from between two passages
        query = _text(ids[length - length // 8 - 1 : length + length // 8], tokenizer)
        return _unpadded(tokenizer, length, [query] * count, passages)
    batch = _unpadded(tokenizer, length, passages)
    if task is tasks.FILLING_IN:
        if tokenizer.mask_token_id is None:
            raise DataError("The model fills in masked tokens, and its tokenizer has no mask.")
        masked_tokens(batch["input_ids"]).fill_(tokenizer.mask_token_id)
    return batch


def masked_tokens(values: Tensor) -> Tensor:
    """Of [passages, tokens, ...]."""
    return values[:, 1::_ONE_MASKED_IN]


def exchange(row: Row, config: Any, tokenizer: Any, length: int) -> Batch | None:
    """A chat's last answer goes to the decoder, and all before it to the encoder."""
    texts = [turn["content"] for turn in row.messages if isinstance(turn["content"], str)]
    if len(texts) < max(len(row.messages), 2) or row.messages[-1]["role"] != "assistant":
        return None
    return _pair("\n\n".join(texts[:-1]), texts[-1], config, tokenizer, length)


def speech(row: Row, processor: Any, length: int) -> Batch:
    if row.audio is None or not row.text.strip():
        raise DataError(
            "This model needs a --dataset whose rows each have `audio`, and what it says as `text`."
        )
    extractor = processor.feature_extractor
    samples = _read_audio(row.audio, extractor.sampling_rate)
    seconds, longest = len(samples) / extractor.sampling_rate, getattr(extractor, "chunk_length", 0)
    if longest and seconds > longest:
        raise DataError(
            f"The clip that says {row.text!r:.40} lasts {seconds:.0f} s, and the model hears "
            f"{longest} s at a time: cut it into shorter ones."
        )
    heard = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    said = processor.tokenizer(row.text, return_tensors="pt").input_ids
    return dict(heard) | {"decoder_input_ids": said[:, :length]}


def _text(ids: list[int], tokenizer: Any) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True) or "."


def _unpadded(tokenizer: Any, length: int, *texts: list[str]) -> Batch:
    """All are cut to the shortest, since padding would count as calibration data."""
    length = max(length, tokenizer.num_special_tokens_to_add(pair=len(texts) > 1) + len(texts))
    options = {"truncation": True, "return_attention_mask": False}
    shortest = min(map(len, tokenizer(*texts, max_length=length, **options).input_ids))
    return dict(tokenizer(*texts, max_length=shortest, return_tensors="pt", **options))


def _pair(prompt: str, answer: str, config: Any, tokenizer: Any, length: int) -> Batch:
    start = getattr(config, "decoder_start_token_id", None)
    said = tokenizer(text_target=answer, truncation=True, max_length=max(length - 1, 1)).input_ids
    return {
        "input_ids": _unpadded(tokenizer, length, [prompt])["input_ids"],
        "decoder_input_ids": torch.tensor(
            [[config.pad_token_id if start is None else start, *said]]
        ),
    }


def _read_audio(audio: Any, rate: int) -> Any:
    """One channel, at `rate` samples a second."""
    import soundfile
    import soxr

    try:
        if isinstance(audio, Mapping):
            samples, own_rate = np.asarray(audio["array"], np.float32), audio["sampling_rate"]
        else:
            file = io.BytesIO(audio) if isinstance(audio, bytes) else audio
            samples, own_rate = soundfile.read(file, dtype="float32")
    except (soundfile.SoundFileError, KeyError, TypeError, ValueError) as error:
        name = "given in the row" if isinstance(audio, bytes | Mapping) else audio
        raise DataError(f"Cannot read the audio {name} (local files only): {error}") from error
    # Libraries put the channels first or last, and there are always more samples.
    mono = samples.mean(int(np.argmin(samples.shape))) if samples.ndim > 1 else samples
    return soxr.resample(mono, own_rate, rate)
