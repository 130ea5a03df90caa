"""Compare a checkpoint with its source, block by block."""

import math
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._data.batches import Batch, Encoder, digest
from bitlathe._data.sources import DataSource
from bitlathe._engine.run import explained_failures
from bitlathe._engine.runner import Runner
from bitlathe._model.files import ModelFiles, read_json
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import Source
from bitlathe._plan.memory import default_budget
from bitlathe._recipe.record import RECORD_FILE, Record, parse_record
from bitlathe.contracts import Quality
from bitlathe.errors import DataError, ModelError

_TOKENS_AT_ONCE = 64


def read_record(checkpoint: Checkpoint) -> Record | None:
    path = checkpoint.files.folder / RECORD_FILE
    return parse_record(read_json(path), str(path)) if path.exists() else None


def open_source(
    checkpoint: Checkpoint, record: Record | None, name: str | None, trust_remote_code: bool
) -> Model:
    if name is not None:
        files = ModelFiles(name)
    elif record is None:
        raise ModelError(
            f"{checkpoint.files.name} does not record its source model: pass --source."
        )
    else:
        name, revision = record.provenance.source, record.provenance.revision
        is_folder = revision.startswith("sha256:")
        if is_folder and not Path(name).is_dir():
            raise ModelError(f"The source model is no longer at {name}: pass --source.")
        files = ModelFiles(name, None if is_folder else revision)
        if files.revision() != revision:
            raise ModelError(
                f"{name} has changed since it was quantized: pass --source to accept that."
            )
    files.download(weights=True)
    skeleton = build_skeleton(files, trust_remote_code, runnable=True)
    return Model(Source(files), skeleton, checkpoint.plugins)


def unseen_sequences(
    encoder: Encoder, data: DataSource, record: Record | None, count: int, length: int
) -> list[Batch]:
    """The first sequences of `data`, after any that the checkpoint was calibrated on."""
    sequences = encoder.sequences(data, length)
    if record and record.recipe.nsamples and record.recipe.seqlen and data.source is not None:
        calibration = encoder.sequences(data, record.recipe.seqlen)
        if digest(islice(calibration, record.recipe.nsamples)) == record.provenance.data_digest:
            sequences = _after(sequences, record.provenance.calibration_tokens, length, record)
    if not (chosen := list(islice(sequences, count))):
        raise DataError(f"Calibration used all of {data}: evaluate on other text.")
    return chosen


def _after(sequences: Iterator[Batch], tokens: int, length: int, record: Record) -> Iterator[Batch]:
    seen = 0
    for sequence in sequences:
        if seen >= tokens:
            return chain([sequence], sequences)
        # Sequences of another length hold another number of BOS tokens; err on the safe side.
        seen += sequence["input_ids"].numel() - (length != record.recipe.seqlen)
    return iter(())


@torch.no_grad()
def compare(source: Model, quantized: Model, batches: list[Batch], device: torch.device) -> Quality:
    totals, count = torch.zeros(4, dtype=torch.float64), 0
    with tempfile.TemporaryDirectory() as name, explained_failures(folder := Path(name)):
        # The source's logits wait on disk, so that only one model's head is ever in memory.
        for index, logits in enumerate(block_by_block(source, batches, device, folder)):
            torch.save(logits, folder / f"logits-{index}.pt")
        for index, logits in enumerate(block_by_block(quantized, batches, device, folder)):
            expected = torch.load(folder / f"logits-{index}.pt", weights_only=True, mmap=True)
            if expected.shape != logits.shape:
                raise ModelError("The source model has another vocabulary than the checkpoint.")
            labels = batches[index]["input_ids"][0, 1:]
            parts = (t.split(_TOKENS_AT_ONCE) for t in (expected[0, :-1], logits[0, :-1], labels))
            for part in zip(*parts, strict=True):
                totals += _score(*part)
            count += len(labels)
    loss, source_loss, divergence, agreement = (totals / count).tolist()
    return Quality(count, math.exp(loss), math.exp(source_loss), divergence, agreement)


def block_by_block(
    model: Model, batches: list[Batch], device: torch.device, folder: Path
) -> Iterator[Tensor]:
    """Each batch's logits, with one block in memory at a time."""
    units = [*model.layout.blocks, *filter(None, [model.layout.head])]
    with Runner(model, device, default_budget(), folder / "activations") as runner:
        (stream,) = runner.start(batches, 1)
        for unit, upcoming in zip(units, [*units[1:], None], strict=True):
            with runner.loaded(unit, upcoming):
                for index in stream.waiting_at(unit):
                    with runner.using({}):
                        output = runner.call(unit, stream, index)
                    if (final := stream.advance(index, output)) is not None:
                        yield final.logits.float().cpu()


def _score(expected: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    p, q = expected.log_softmax(-1), logits.log_softmax(-1)
    sums = [
        -q.gather(1, labels[:, None]).sum(),
        -p.gather(1, labels[:, None]).sum(),
        (p.exp() * (p - q)).sum(),
        (p.argmax(-1) == q.argmax(-1)).sum(),
    ]
    return torch.stack([value.double() for value in sums])
