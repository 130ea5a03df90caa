"""Find a checkpoint's source and text that it has not seen, and score it on that."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest
from bitlathe._data.calibration_set import own_count
from bitlathe._jobs.comparing import compare, require_alike
from bitlathe._model.activations import NO_ROUNDING, Rounding
from bitlathe._model.files import Access, Location, ModelFiles
from bitlathe._model.merged import AdapterFiles
from bitlathe._model.model import Model
from bitlathe._model.source import Source, merge, open_files, open_model
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.places import recall
from bitlathe._recipe.record import Record, read_record
from bitlathe.contracts import DataSource, Quality
from bitlathe.errors import DataError, ModelError, RecipeError

Files = TypeVar("Files", bound=ModelFiles)
_USUAL_LENGTH = 512
_BUILT_IN = "held-out built-in text, which a model wrote"
_RANDOM = "random ids"


def evaluate(
    locations: Sequence[Location],
    source: Source | None,
    lora: Location | None,
    data: DataSource,
    nsamples: int,
    seqlen: int | None,
    device: torch.device,
    access: Access,
    listeners: Sequence[object] = (),
) -> list[Quality]:
    checkpoints = [open_to_run(location, access) for location in locations]
    first = checkpoints[0]
    longest = first.model.longest_sequence
    if nsamples < 1 or not (seqlen is None or 2 <= seqlen <= longest):
        raise RecipeError(f"--nsamples must be positive, and --seqlen from 2 to {longest}.")
    original = open_source(checkpoints, source, lora)
    for checkpoint in checkpoints:
        require_alike(original, checkpoint.model)
    if seqlen is None:
        per_sample, seqlen = _sample(original)
        nsamples *= per_sample
    original.files.download(weights=False)
    # The checkpoint's own tokenizer is among the things that are being judged.
    reader = original if original.files.has_tokenizer() else first.model
    encoder = Encoder(reader, Plugins(first.plugins.selected, listeners=listeners))
    batches = unseen_sequences(encoder, data, _records(checkpoints), nsamples, seqlen)
    original.files.download(weights=True)
    text = _BUILT_IN if data.source is None else str(data)
    return compare(original, checkpoints, batches, device, text)


def _sample(model: Model) -> tuple[int, int]:
    """The number and the length of the sequences that count as one."""
    task = model.layout.task
    count, length = task.sample if task and task.sample else (1, _USUAL_LENGTH)
    return count, min(length, model.longest_sequence)


@dataclass
class RunScorer:
    """Scores a run's staged checkpoints: on the built-in text, and on what is left of its data."""

    plugins: Plugins
    access: Access
    device: torch.device
    source: ModelFiles | None = None
    """None stands for the recorded one."""
    unseen: Iterator[Batch] | None = None
    converted_from: Location | None = None
    """A conversion's input, which stands in for a recorded source that is not at hand."""
    _taken: list[Batch] = field(default_factory=list)

    def __call__(self, folder: Path, count: int, longest: int = _USUAL_LENGTH) -> Quality:
        checkpoint = open_to_run(folder, self.access)
        original, rounding, reference = self._reference(checkpoint)
        per_sample, length = _sample(original)
        count, length = count * per_sample, min(length, longest)

        def score(batches: list[Batch], text: str) -> Quality:
            (quality,) = compare(original, [checkpoint], batches, self.device, text, rounding)
            return replace(quality, reference=reference)

        held_out = self._held_out(count)
        own = score(held_out, "held-out rows of the calibration data") if held_out else None
        task = original.layout.task
        if task and not task.reads_text:
            if own is None:
                raise DataError("This model reads no text: give `bitlathe eval` a --dataset.")
            return own
        try:
            encoder = Encoder(original, checkpoint.plugins)
            general = list(islice(encoder.sequences(DataSource(held_out=True), length), count))
        except (DataError, ModelError) as error:  # such as for want of a tokenizer
            if own:
                return own
            self.plugins.notice(f"The score is on {_RANDOM}, as no text can be read. {error}")
            return score(_random_sequences(original, count, length), _RANDOM)
        return replace(score(general, _BUILT_IN), on_own_data=own)

    def _reference(self, checkpoint: Checkpoint) -> tuple[Model, Rounding, str]:
        """The model to compare with, the rounding of its activations, and its name in a verdict."""
        if self.converted_from and not _has_source_at_hand(checkpoint):
            earlier = open_to_run(self.converted_from, self.access)
            return earlier.model, earlier.rounding, "the checkpoint that it was converted from"
        files = self.source or _recorded_source([checkpoint])
        original = open_model(files, checkpoint.plugins, runnable=True)
        files.download(weights=True)
        return original, NO_ROUNDING, Quality.reference

    def _held_out(self, count: int) -> list[Batch]:
        if self.unseen is None:
            return self._taken[:count]
        why = "calibration used all of it"
        try:
            self._taken += islice(self.unseen, max(count - len(self._taken), 0))
        except DataError as error:
            why = str(error).rstrip(".")
        if not self._taken:
            self.unseen = None
            self.plugins.notice(f"There is no score on your own data: {why}.")
        return self._taken[:count]


def _has_source_at_hand(checkpoint: Checkpoint) -> bool:
    try:
        files = _recorded_source([checkpoint])
        files.specs()
    except ModelError:
        return False
    return not files.bytes_to_download()


def _random_sequences(model: Model, count: int, length: int) -> list[Batch]:
    """They show ruin as text does, though the finer figures mean less."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(model.text_config.vocab_size, (count, 1, length), generator=generator)
    if model.skeleton.config.is_encoder_decoder:
        return [{"input_ids": row, "decoder_input_ids": row.flip(1)} for row in rows]
    return [{"input_ids": row} for row in rows]


def open_source(
    checkpoints: Sequence[Checkpoint], source: Source | None, lora: Location | None
) -> Model:
    """The given one, or else the one that the checkpoints record."""
    access, adapters = checkpoints[0].files.access, checkpoints[0].plugins
    if source is not None:
        files = open_files(source, access, adapters, lora=lora)
    elif lora:
        raise RecipeError("--lora is merged into the model that --source names: pass both.")
    else:
        files = _recorded_source(checkpoints)
    return open_model(files, adapters, runnable=True)


def _records(checkpoints: Sequence[Checkpoint]) -> list[Record]:
    return [record for each in checkpoints if (record := read_record(each.files.folder))]


def _recorded_source(checkpoints: Sequence[Checkpoint]) -> ModelFiles:
    first, origins = checkpoints[0], [record.provenance for record in _records(checkpoints)]
    known = {(own.revision, own.base_revision) for own in origins if own.revision}
    if len(known) > 1:
        raise ModelError("The checkpoints were made from different models: pass --source.")
    origin, access = next((own for own in origins if own.source), None), first.files.access
    if not (origin and origin.source and origin.revision):
        raise ModelError(f"{first.files.name} does not record its source model: pass --source.")
    if not (origin.base and origin.base_revision):
        return _reopen(ModelFiles, origin.source, origin.revision, access)
    base = _reopen(ModelFiles, origin.base, origin.base_revision, access)
    return merge(base, _reopen(AdapterFiles, origin.source, origin.revision, access), first.plugins)


def _reopen(kind: type[Files], name: str, revision: str, access: Access) -> Files:
    if not revision.startswith("sha256:"):
        return kind(name, access, revision)
    if not (folders := recall(name, revision)):
        raise ModelError(f"The source model {name} is no longer here: pass --source.")
    for folder in folders:
        with suppress(ModelError):
            files = kind(folder, access)
            files.specs()
            if files.revision() == revision:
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
            # Sequences of another length hold another number of BOS tokens; err on the safe side.
            tokens = max(count_tokens(seen), (len(seen) - 1) * seqlen)
            runs = math.ceil(tokens / (length - (length != seqlen)))
            # A row that stands alone is one sequence at any length.
            used = max(used, runs, sum(len(batch) > 1 for batch in seen))
    if not (chosen := list(islice(encoder.sequences(data, length), used, used + count))):
        raise DataError(f"Calibration used all of {data}: evaluate on other text.")
    return chosen
