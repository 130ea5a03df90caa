"""Turn each task's outputs into choices, on which two models can be compared."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import Prediction, Task
from bitlathe.errors import ModelError
from bitlathe_encoders import _tasks as tasks
from bitlathe_encoders._inputs import Batch, masked_tokens
from bitlathe_encoders._measures import cosines, pools

# The factor on cosines that such models are commonly trained with.
_SHARPNESS = 20
_TEXTS_AT_ONCE = 4


def predictions(
    outputs: Iterable[tuple[Batch, Tensor]], task: Task, folder: Path
) -> Iterator[Prediction]:
    if task in (tasks.EMBEDDING, tasks.ENCODER_HALF):
        pooling = _pooling(folder)
        embeddings = torch.cat([_pooled(states, pooling) for _, states in outputs])
        if len(embeddings) > 2:
            yield from _neighbours(embeddings)
    elif task in (tasks.RERANKING, tasks.REGRESSION):
        scores = torch.cat([logits for _, logits in outputs])
        # Each output picks the best of a few texts, which for a reranker share their query.
        if len(scores) > 1:
            yield from (Prediction(part.T, values=part) for part in scores.split(_TEXTS_AT_ONCE))
    else:
        yield from (_prediction(batch, logits, task) for batch, logits in outputs)


def join_span_logits(model: Any, inputs: Any, output: Any) -> None:
    """A forward hook. The engine hands on `logits`, which become [questions, 2, tokens]."""
    output["logits"] = torch.stack([output.start_logits, output.end_logits], 1)


def _prediction(batch: Batch, logits: Tensor, task: Task) -> Prediction:
    if task in (tasks.TEXT_TO_TEXT, tasks.SPEECH_TO_TEXT):
        return Prediction(logits[0, :-1], labels=batch["decoder_input_ids"][0, 1:])
    if task is tasks.FILLING_IN:
        return Prediction(masked_tokens(logits).flatten(0, 1))
    if task is tasks.ANSWERING:
        return Prediction(logits.flatten(0, 1), values=logits.argmax(-1))
    cases = logits.flatten(0, -2)
    if task is tasks.MULTI_LABEL or cases.shape[1] == 1:
        no_and_yes = torch.stack(
            [torch.zeros_like(cases), cases], -1
        )  # a softmax is then a sigmoid
        values = no_and_yes if task is tasks.MULTI_LABEL else no_and_yes[:, 0]
        return Prediction(no_and_yes.flatten(0, 1), values=values)
    return Prediction(cases, values=cases)


def _neighbours(embeddings: Tensor) -> Iterator[Prediction]:
    """Each text chooses among all the others of its pool."""
    for pool in pools(embeddings):
        rows = zip(cosines(pool).split(_TEXTS_AT_ONCE), pool.split(_TEXTS_AT_ONCE), strict=True)
        for to_others, part in rows:
            vectors = part.clone()  # which is then saved without the rest
            yield Prediction(_SHARPNESS * to_others, embeddings=vectors, values=vectors)


def _pooling(folder: Path) -> str:
    """By sentence-transformers' names, in either way that it stores them."""
    is_used = (folder / "modules.json").exists()
    path = next(folder.glob(tasks.POOLING_FILES), None) if is_used else None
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
