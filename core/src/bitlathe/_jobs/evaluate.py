"""Compare checkpoints with their source, block by block."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from rich import filesize
from torch import Tensor

from bitlathe._checkpoint.lone_file import LoneFile
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest
from bitlathe._data.blending import own_count
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._jobs.failures import explained_failures
from bitlathe._model.activations import Rounding
from bitlathe._model.files import Access, Location, ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.source import open_model
from bitlathe._plan.memory import default_memory
from bitlathe._recipe.record import Record, read_record
from bitlathe._support.tensors import relative_error
from bitlathe.contracts import DataSource, Quality
from bitlathe.errors import DataError, ModelError, OutputError, RecipeError

_TOKENS_AT_ONCE = 64
_WATCHED_TOKENS = 16
# Some formats drop the rows that only pad a vocabulary to a round size. As a share of it:
_PADDING = 0.005

States = dict[str, list[Tensor]]
"""After each block, the hidden state of each batch's last few tokens."""


def evaluate(
    locations: Sequence[Location],
    source: Location | None,
    data: DataSource,
    nsamples: int,
    seqlen: int | None,
    device: torch.device,
    access: Access,
) -> list[Quality]:
    checkpoints = [open_to_run(location, access) for location in locations]
    first = checkpoints[0]
    longest = first.model.longest_sequence
    seqlen = min(512, longest) if seqlen is None else seqlen
    if nsamples < 1 or not 2 <= seqlen <= longest:
        raise RecipeError(f"--nsamples must be positive, and --seqlen from 2 to {longest}.")
    records = [record for each in checkpoints if (record := read_record(each.files.folder))]
    files = _recorded_source(first, records) if source is None else ModelFiles(source, access)
    original = open_model(files, first.plugins, runnable=True)
    # A lone file has no tokenizer that transformers could load.
    reader = original if isinstance(first.files, LoneFile) else first.model
    reader.files.download(weights=False)
    batches = unseen_sequences(Encoder(reader, first.plugins), data, records, nsamples, seqlen)
    files.download(weights=True)
    return _compare(original, checkpoints, batches, device)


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
        return ModelFiles(origin.source, checkpoint.files.access, origin.revision)
    if not (folders := origin.source_folders()):
        raise ModelError(f"The source model {origin.source} is no longer here: pass --source.")
    for folder in folders:
        with suppress(ModelError):
            files = ModelFiles(folder, checkpoint.files.access)
            files.specs()
            if files.revision() == origin.revision:
                return files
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
        seen = list(islice(encoder.sequences(data, seqlen), own_count(record.recipe)))
        if digest(seen) == record.provenance.data_digest:
            tokens = count_tokens(seen)
            # Sequences of another length hold another number of BOS tokens; err on the safe side.
            used = max(used, math.ceil(tokens / (length - (length != seqlen))))
    if not (chosen := list(islice(encoder.sequences(data, length), used, used + count))):
        raise DataError(f"Calibration used all of {data}: evaluate on other text.")
    return chosen


@torch.no_grad()
def _compare(
    source: Model, checkpoints: Sequence[Checkpoint], batches: list[Batch], device: torch.device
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
        machine = Machine(World(device), default_memory(), folder / "activations")
        states: States = defaultdict(list)
        with Network(source, batches, machine) as network:
            for index, logits in enumerate(network.forward(watch=partial(_keep_tail, states))):
                torch.save(logits.cpu(), folder / f"logits-{index}.pt")
                del logits
        return [
            _quality(Network(each.model, batches, machine), each.rounding, folder, states)
            for each in checkpoints
        ]


def _quality(
    network: Network, rounding: Rounding, folder: Path, expected_states: States
) -> Quality:
    totals, count = torch.zeros(4, dtype=torch.float64), 0
    states: States = defaultdict(list)
    with network:
        watch = partial(_keep_tail, states)
        for index, logits in enumerate(network.forward(rounding=rounding, watch=watch)):
            expected = torch.load(folder / f"logits-{index}.pt", weights_only=True, mmap=True)
            widths = expected.shape[-1], logits.shape[-1]
            if max(widths) - min(widths) > _PADDING * min(widths) or len(states) != len(
                expected_states
            ):
                name = network.model.files.name
                raise ModelError(f"The source has another vocabulary or depth than {name}.")
            labels = network.batches[index]["input_ids"][0, 1:]
            shared = min(widths)
            columns = expected[0, :-1, :shared], logits[0, :-1, :shared].cpu(), labels
            parts = zip(*(column.split(_TOKENS_AT_ONCE) for column in columns), strict=True)
            totals += sum(_score(*part) for part in parts)
            count += len(labels)
            del expected, logits, columns, parts
    # By position, as a checkpoint may hold only the language model, under other names.
    errors = {
        block: relative_error(torch.cat(own), torch.cat(expected))
        for own, (block, expected) in zip(states.values(), expected_states.items(), strict=True)
    }
    loss, source_loss, divergence, agreement = (totals / count).tolist()
    return Quality(count, math.exp(loss), math.exp(source_loss), divergence, agreement, errors)


def _keep_tail(states: States, block: str, state: Tensor) -> None:
    tail = state.flatten(0, -2)[-_WATCHED_TOKENS:]
    states[block].append(tail.to("cpu", torch.float32, copy=True))


def _score(expected: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    p, q = expected.log_softmax(-1), logits.log_softmax(-1)
    sums = [
        -q.gather(1, labels[:, None]).sum(),
        -p.gather(1, labels[:, None]).sum(),
        (p.exp() * (p - q)).sum(),
        (p.argmax(-1) == q.argmax(-1)).sum(),
    ]
    return torch.stack([value.double() for value in sums])
