"""Turn each task's outputs into choices, on which two models can be compared."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from bitlathe.contracts import Prediction, Task
from bitlathe.errors import ModelError
from bitlathe_encoders import _tasks as tasks
from bitlathe_encoders._inputs import Batch, masked_tokens

# The factor on cosines that such models are commonly trained with.
_SHARPNESS = 20


def predictions(
    outputs: Iterable[tuple[Batch, Tensor]], task: Task, folder: Path
) -> Iterator[Prediction]:
    if task in (tasks.EMBEDDING, tasks.ENCODER_HALF):
        pooling = _pooling(folder)
        yield from _neighbours([_pooled(states, pooling) for _, states in outputs])
        return
    for batch, logits in outputs:
        if "decoder_input_ids" in batch:
            yield Prediction(logits[0, :-1], labels=batch["decoder_input_ids"][0, 1:])
        elif task is tasks.FILLING_IN:
            yield Prediction(masked_tokens(logits).flatten(0, 1))
        else:  # a reranker chooses among a batch's passages
            yield Prediction(logits.T if task is tasks.RERANKING else logits.flatten(0, -2))


def _neighbours(batches: list[Tensor]) -> Iterator[Prediction]:
    """Each text chooses among all the others."""
    everything = torch.nn.functional.normalize(torch.cat(batches))
    count = len(everything)
    if count < 3:
        return
    others = (everything @ everything.T)[~torch.eye(count, dtype=torch.bool)].view(count, -1)
    for cosines, own in zip(others.split(list(map(len, batches))), batches, strict=True):
        yield Prediction(_SHARPNESS * cosines, embeddings=own)


def _pooling(folder: Path) -> str:
    """By sentence-transformers' names, in either way that it stores them."""
    path = next(folder.glob(tasks.POOLING_FILES), None)
    try:
        settings = dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}): restore it.") from error
    chosen = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True]
    return " ".join([str(settings.get("pooling_mode")), *chosen])


def _pooled(states: Tensor, pooling: str) -> Tensor:
    if "lasttoken" in pooling:
        return states[:, -1].clone()
    if "cls" in pooling:
        return states[:, 0].clone()
    return states.amax(1) if "max" in pooling else states.mean(1)
