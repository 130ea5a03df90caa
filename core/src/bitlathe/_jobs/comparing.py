"""Compare checkpoints with their source, block by block."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from rich import filesize
from torch import Tensor

from bitlathe import hooks
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._data.batches import Batch, count_tokens
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._jobs.failures import explained_failures
from bitlathe._model.activations import NO_ROUNDING, Rounding
from bitlathe._model.model import Model
from bitlathe._plan.memory import default_memory
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import relative_error
from bitlathe.contracts import Prediction, Quality
from bitlathe.errors import DataError, ModelError, OutputError

_CASES_AT_ONCE = 64
_WATCHED_TOKENS = 16
# Some formats drop the rows that only pad a vocabulary to a round size. As a share of it:
_PADDING = 0.005

States = dict[str, list[Tensor]]
"""After each block, the hidden state of each batch's last few tokens."""
Figures = dict[str, Tensor]
"""Each holds a value for every case, such as a token."""


@torch.no_grad()
def compare(
    source: Model,
    checkpoints: Sequence[Checkpoint],
    batches: list[Batch],
    device: torch.device,
    text: str,
) -> list[Quality]:
    with (
        tempfile.TemporaryDirectory() as name,
        explained_failures(folder := Path(name), "lower --seqlen"),
    ):
        _require_room(folder, source, batches)
        machine = Machine(World(device), default_memory(), folder / "activations")
        predict = partial(_predict, checkpoints[0].plugins, source.files.folder, batches, machine)

        # The source's logits wait on disk, so that only one model's head is ever in memory.
        expected_states: States = defaultdict(list)
        paths: list[Path] = []
        for prediction in predict(source, NO_ROUNDING, expected_states):
            paths.append(folder / f"prediction-{len(paths)}.pt")
            torch.save(vars(prediction), paths[-1])
            del prediction
        if not paths:
            raise DataError(f"There is too little of {text} to score this kind of model.")

        qualities = []
        for checkpoint in checkpoints:
            _require_alike(source, checkpoint.model)
            states: States = defaultdict(list)
            predictions = predict(checkpoint.model, checkpoint.rounding, states)
            figures = list(map(_figures, paths, predictions))
            errors = _block_errors(states, expected_states)
            qualities.append(_quality(figures, errors, source, checkpoint, batches, text))
        return qualities


def _require_room(folder: Path, source: Model, batches: list[Batch]) -> None:
    width = source.text_config.vocab_size if source.layout.head else 1
    needed = 4 * count_tokens(batches) * width
    if needed > shutil.disk_usage(folder).free:
        raise OutputError(
            f"The source's logits need {filesize.decimal(needed)} in {folder.parent}: lower "
            "--nsamples or --seqlen, or set TMPDIR to a folder with room."
        )


def _require_alike(source: Model, model: Model) -> None:
    if source.layout.task != model.layout.task:
        raise ModelError(f"The source is another kind of model than {model.files.name}.")
    widths = [each.text_config.vocab_size for each in (source, model)]
    is_as_deep = len(source.layout.blocks) == len(model.layout.blocks)
    if max(widths) - min(widths) > _PADDING * min(widths) or not is_as_deep:
        raise ModelError(f"The source has another vocabulary or depth than {model.files.name}.")


def _predict(
    adapters: Plugins,
    side_files: Path,
    batches: list[Batch],
    machine: Machine,
    model: Model,
    rounding: Rounding,
    states: States,
) -> Iterator[Prediction]:
    with Network(model, batches, machine) as network:
        walk = map(Tensor.cpu, network.forward(None, rounding, partial(_keep_tail, states)))
        if model.layout.task:
            outputs = zip(batches, walk, strict=True)
            hook = hooks.bitlathe_predict
            yield from adapters.call(hook, outputs=outputs, layout=model.layout, folder=side_files)
        else:
            yield from map(_next_tokens, batches, walk)


def _next_tokens(batch: Batch, logits: Tensor) -> Prediction:
    return Prediction(logits[0, :-1], labels=batch["input_ids"][0, 1:])


def _keep_tail(states: States, block: str, state: Tensor) -> None:
    tail = state.flatten(0, -2)[-_WATCHED_TOKENS:]
    states[block].append(tail.to("cpu", torch.float32, copy=True))


def _block_errors(states: States, expected_states: States) -> dict[str, float]:
    """By position, as a checkpoint may hold only the language model, under other names."""
    return {
        block: relative_error(torch.cat(own), torch.cat(expected))
        for own, (block, expected) in zip(states.values(), expected_states.items(), strict=True)
    }


def _figures(path: Path, found: Prediction) -> Figures:
    expected = Prediction(**torch.load(path, weights_only=True, mmap=True))
    width, parts = min(expected.logits.shape[1], found.logits.shape[1]), []
    for start in range(0, len(found.logits), _CASES_AT_ONCE):
        rows = slice(start, start + _CASES_AT_ONCE)
        p, q = (each.logits[rows, :width].log_softmax(-1) for each in (expected, found))
        part = {"kl": (p.exp() * (p - q)).sum(-1), "agreement": p.argmax(-1) == q.argmax(-1)}
        if found.labels is not None:
            part["loss"] = -q.gather(1, found.labels[rows, None])[:, 0]
            part["source loss"] = -p.gather(1, found.labels[rows, None])[:, 0]
        parts.append(part)
    figures = _joined(parts)
    if found.embeddings is not None and expected.embeddings is not None:
        figures["cosine"] = torch.cosine_similarity(found.embeddings, expected.embeddings)
    return figures


def _joined(parts: Sequence[Figures]) -> Figures:
    return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}


def _quality(
    figures: Sequence[Figures],
    errors: dict[str, float],
    source: Model,
    checkpoint: Checkpoint,
    batches: list[Batch],
    text: str,
) -> Quality:
    whole, task = _joined(figures), source.layout.task
    means = {name: float(values.mean()) for name, values in whole.items()}
    size = checkpoint.files.weight_bytes()
    # A checkpoint may lack a source's towers, or hold a tied weight twice.
    weights = min(source.count_all(), checkpoint.model.count_all())
    return Quality(
        tokens=count_tokens(batches) if task else len(whole["kl"]),
        perplexity=math.exp(means["loss"]) if "loss" in means else None,
        source_perplexity=math.exp(means["source loss"]) if "loss" in means else None,
        kl_divergence=means["kl"],
        top1_agreement=means["agreement"],
        block_errors=errors,
        kl_standard_error=_standard_error([part["kl"] for part in figures], means["kl"]),
        kl_p99=float(whole["kl"].kthvalue(math.ceil(0.99 * len(whole["kl"]))).values),
        size=size,
        bits_per_weight=8 * size / weights,
        choice=task.choice if task else Quality.choice,
        cosine_similarity=means.get("cosine"),
        text=text,
    )


def _standard_error(sequences: Sequence[Tensor], mean: float) -> float:
    """A sequence's tokens are alike, so each counts as one draw. A lone one's count one by one."""
    draws: Iterable[Tensor] = sequences if len(sequences) > 1 else sequences[0].split(1)
    sums = torch.stack([(draw - mean).sum() for draw in draws])
    cases = sum(map(len, sequences))
    return math.sqrt(float(sums.square().sum()) * len(sums) / max(len(sums) - 1, 1)) / cases
