"""Compare checkpoints with their source, block by block."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from rich import filesize
from torch import Tensor

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest
from bitlathe._engine.runner import Runner, hidden_state
from bitlathe._failures import explained_failures
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import Source
from bitlathe._plan.memory import default_budget
from bitlathe._recipe.record import Record
from bitlathe._tensors import relative_error
from bitlathe.contracts import DataSource, Quality
from bitlathe.errors import DataError, ModelError, OutputError

_TOKENS_AT_ONCE = 64
_WATCHED_TOKENS = 16

States = dict[str, list[Tensor]]
"""After each block, the hidden state of each batch's last few tokens."""


def open_source(
    checkpoint: Checkpoint, records: Sequence[Record], name: str | None, trust_remote_code: bool
) -> Model:
    files = _recorded_source(checkpoint, records) if name is None else ModelFiles(name)
    source = Source(files)
    files.download(weights=True)
    return Model(
        source, build_skeleton(files, trust_remote_code, runnable=True), checkpoint.plugins
    )


def _recorded_source(checkpoint: Checkpoint, records: Sequence[Record]) -> ModelFiles:
    known = {r.provenance.revision: r.provenance for r in records if r.provenance.source}
    if len(known) > 1:
        raise ModelError("The checkpoints were made from different models: pass --source.")
    origin = next(iter(known.values()), None)
    if not (origin and origin.source and origin.revision):
        raise ModelError(
            f"{checkpoint.files.name} does not record its source model: pass --source."
        )
    if not origin.is_folder:
        return ModelFiles(origin.source, origin.revision)
    if not (folders := origin.source_folders()):
        raise ModelError(f"The source model {origin.source} is no longer here: pass --source.")
    for folder in folders:
        with suppress(ModelError):
            files = ModelFiles(folder)
            files.open_weights()
            if files.revision() == origin.revision:
                return ModelFiles(folder)
    raise ModelError(
        f"{folders[0]} has changed since it was quantized: pass --source to accept that."
    )


def unseen_sequences(
    encoder: Encoder, data: DataSource, records: Sequence[Record], count: int, length: int
) -> list[Batch]:
    """The first sequences of `data`, after any that a checkpoint was calibrated on."""
    used = 0
    for record in records if data.source is not None else ():
        nsamples, seqlen = record.recipe.nsamples, record.recipe.seqlen
        if not (nsamples and seqlen):
            continue
        if (
            digest(islice(encoder.sequences(data, seqlen), nsamples))
            == record.provenance.data_digest
        ):
            tokens = record.provenance.calibration_tokens
            # Sequences of another length hold another number of BOS tokens; err on the safe side.
            used = max(used, math.ceil(tokens / (length - (length != seqlen))))
    if not (chosen := list(islice(encoder.sequences(data, length), used, used + count))):
        raise DataError(f"Calibration used all of {data}: evaluate on other text.")
    return chosen


@torch.no_grad()
def compare(
    source: Model, models: Sequence[Model], batches: list[Batch], device: torch.device
) -> list[Quality]:
    with (
        tempfile.TemporaryDirectory() as name,
        explained_failures(folder := Path(name), "lower --seqlen"),
    ):
        # The source's logits wait on disk, so that only one model's head is ever in memory.
        needed = 4 * count_tokens(batches) * source.text_config.vocab_size
        if needed > shutil.disk_usage(folder).free:
            raise OutputError(
                f"The source's logits need {filesize.decimal(needed)} in {folder.parent}: lower "
                "--nsamples or --seqlen, or set TMPDIR to a folder with room."
            )
        states: States = defaultdict(list)
        for index, logits in enumerate(block_by_block(source, batches, device, folder, states)):
            torch.save(logits, folder / f"logits-{index}.pt")
            del logits
        return [_quality(model, batches, device, folder, states) for model in models]


def _quality(
    model: Model, batches: list[Batch], device: torch.device, folder: Path, expected_states: States
) -> Quality:
    totals, count = torch.zeros(4, dtype=torch.float64), 0
    states: States = defaultdict(list)
    for index, logits in enumerate(block_by_block(model, batches, device, folder, states)):
        expected = torch.load(folder / f"logits-{index}.pt", weights_only=True, mmap=True)
        if expected.shape != logits.shape or states.keys() != expected_states.keys():
            raise ModelError(f"The source has another vocabulary or depth than {model.files.name}.")
        labels = batches[index]["input_ids"][0, 1:]
        parts = (t.split(_TOKENS_AT_ONCE) for t in (expected[0, :-1], logits[0, :-1], labels))
        totals += sum(_score(*part) for part in zip(*parts, strict=True))
        count += len(labels)
        del expected, logits
    errors = {
        block: relative_error(torch.cat(own), torch.cat(expected_states[block]))
        for block, own in states.items()
    }
    loss, source_loss, divergence, agreement = (totals / count).tolist()
    return Quality(count, math.exp(loss), math.exp(source_loss), divergence, agreement, errors)


def block_by_block(
    model: Model, batches: list[Batch], device: torch.device, folder: Path, states: States
) -> Iterator[Tensor]:
    """Each batch's logits, with one block in memory at a time. Fills in `states` on the way."""
    units = [*model.layout.blocks, *filter(None, [model.layout.head])]
    with Runner(model, device, default_budget(), folder / "activations") as runner:
        (stream,) = runner.start(batches, 1)
        for unit, upcoming in zip(units, [*units[1:], None], strict=True):
            with runner.loaded(unit, upcoming):
                for index in stream.waiting_at(unit):
                    with runner.using({}):
                        output = runner.call(unit, stream, index)
                    if unit != model.layout.head:
                        tail = hidden_state(output).flatten(0, -2)[-_WATCHED_TOKENS:]
                        states[unit].append(tail.to("cpu", torch.float32, copy=True))
                    if (output := stream.advance(index, output)) is not None:
                        yield output.logits.float().cpu()
                    del output


def _score(expected: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    p, q = expected.log_softmax(-1), logits.log_softmax(-1)
    sums = [
        -q.gather(1, labels[:, None]).sum(),
        -p.gather(1, labels[:, None]).sum(),
        (p.exp() * (p - q)).sum(),
        (p.argmax(-1) == q.argmax(-1)).sum(),
    ]
    return torch.stack([value.double() for value in sums])
