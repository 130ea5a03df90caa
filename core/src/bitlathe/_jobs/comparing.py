"""Compare checkpoints with their source, block by block."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich import filesize
from torch import Tensor

from bitlathe import hooks
from bitlathe._checkpoint.lone_file import LoneFile
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._data.batches import Batch, count_tokens
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._jobs.failures import explained_failures
from bitlathe._jobs.figures import capped, case_figures, summarise, without_figures
from bitlathe._jobs.tokenizing import with_tokenizer_judged
from bitlathe._model.activations import NO_ROUNDING, Rounding
from bitlathe._model.model import Model
from bitlathe._plan.memory import default_memory
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import relative_error
from bitlathe.contracts import Prediction, Quality
from bitlathe.errors import DataError, ModelError, OutputError, PluginError

_WATCHED_TOKENS = 16
# Some formats drop the rows that only pad a vocabulary to a round size. As a share of it:
_PADDING = 0.005
_SAVING = "lower --seqlen"


@dataclass
class _Pass:
    """One model's walk over the batches."""

    model: Model
    rounding: Rounding
    states: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """After each block, the hidden state of each batch's last few tokens."""

    def predict(
        self, batches: list[Batch], machine: Machine, adapters: Plugins
    ) -> Iterator[Prediction]:
        layout, folder = self.model.layout, self.model.files.folder
        with Network(self.model, batches, machine) as network:
            logits = map(_checked, network.forward(None, self.rounding, self._keep_tail))
            if layout.task:
                outputs = zip(batches, logits, strict=True)
                hook = hooks.bitlathe_predict
                yield from adapters.call(hook, outputs=outputs, layout=layout, folder=folder)
            else:
                yield from map(_next_tokens, batches, logits)

    def block_errors(self, expected: "_Pass") -> dict[str, float]:
        """By position, as a checkpoint may hold only the language model, under other names."""
        pairs = zip(self.states.values(), expected.states.items(), strict=True)
        return {
            block: capped(relative_error(torch.cat(states), torch.cat(source_states)))
            for states, (block, source_states) in pairs
        }

    def _keep_tail(self, block: str, state: Tensor) -> None:
        tail = state.flatten(0, -2)[-_WATCHED_TOKENS:]
        self.states[block].append(tail.to("cpu", torch.float32, copy=True))


@torch.no_grad()
def compare(
    source: Model,
    checkpoints: Sequence[Checkpoint],
    batches: list[Batch],
    device: torch.device,
    text: str,
    source_rounding: Rounding = NO_ROUNDING,
) -> list[Quality]:
    with (
        tempfile.TemporaryDirectory() as name,
        explained_failures(folder := Path(name), _SAVING),
        _full_float32(),
    ):
        _require_room(folder, source, batches)
        machine = Machine(World(device), default_memory(), folder / "activations", exact=True)
        predict = partial(
            _Pass.predict, batches=batches, machine=machine, adapters=checkpoints[0].plugins
        )

        # The source's logits wait on disk, so that only one model's head is ever in memory.
        expected = _Pass(source, source_rounding)
        paths: list[Path] = []
        try:
            for prediction in predict(expected):
                paths.append(folder / f"prediction-{len(paths)}.pt")
                torch.save(vars(prediction), paths[-1])
                del prediction
        except _NotFinite:
            raise ModelError("The source itself gives NaN or infinity: repair it first.") from None
        if not paths:
            raise DataError(f"There is too little of {text} to score this kind of model.")

        qualities = []
        for checkpoint in checkpoints:
            found = _Pass(checkpoint.model, checkpoint.rounding)
            try:
                with explained_failures(folder, _SAVING):
                    figures = list(map(case_figures, map(_load, paths), predict(found)))
            except (ModelError, PluginError) as error:
                # The source has just run on these very batches, so the checkpoint is to blame.
                quality = without_figures(_fault(error, checkpoint))
            else:
                quality = summarise(figures, source.layout.task)
                quality = replace(quality, block_errors=found.block_errors(expected))
            qualities.append(_described(quality, source, checkpoint, batches, text))
        return qualities


def require_alike(source: Model, model: Model) -> None:
    """Refuse a source that the checkpoint cannot have been made from."""
    if source.layout.task != model.layout.task:
        raise ModelError(f"The source is another kind of model than {model.files.name}.")
    sizes = {
        "vocabulary": (source.text_config.vocab_size, model.text_config.vocab_size, _PADDING),
        "depth": (len(source.layout.blocks), len(model.layout.blocks), 0),
        "width": (source.hidden_size, model.hidden_size, 0),
    }
    if source.layout.task and not source.layout.head:
        labels = (getattr(each.text_config, "num_labels", 0) for each in (source, model))
        sizes["number of labels"] = (next(labels), next(labels), 0)
    for what, (expected, found, tolerance) in sizes.items():
        if abs(expected - found) > tolerance * min(expected, found):
            raise ModelError(
                f"The source has another {what} than {model.files.name} ({expected} against "
                f"{found}): pass as --source the model that it was made from."
            )


def _require_room(folder: Path, source: Model, batches: list[Batch]) -> None:
    width = source.text_config.vocab_size if source.layout.head else 1
    needed = 4 * count_tokens(batches) * width
    if needed > shutil.disk_usage(folder).free:
        raise OutputError(
            f"The source's logits need {filesize.decimal(needed)} in {folder.parent}: lower "
            "--nsamples or --seqlen, or set TMPDIR to a folder with room."
        )


@contextmanager
def _full_float32() -> Iterator[None]:
    """A GPU rounds float32 operands to TF32 in convolutions, and after training in products too."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # from torch 2.9
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
        setting: tuple[str, object] = ("fp32_precision", "ieee")
    else:
        owners, setting = [backends.cuda.matmul, backends.cudnn], ("allow_tf32", False)
    name, value = setting
    with ExitStack() as exits:
        for owner in owners:
            exits.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class _NotFinite(ModelError):
    """A model's outputs hold NaN or infinity."""


def _checked(outputs: Tensor) -> Tensor:
    """The largest of each row shows it all. Some models rule tokens out with minus infinity."""
    if not outputs.amax(-1).isfinite().all():
        raise _NotFinite("its outputs hold NaN or infinity")
    return outputs.cpu()


def _next_tokens(batch: Batch, logits: Tensor) -> Prediction:
    return Prediction(logits[0, :-1], labels=batch["input_ids"][0, 1:])


def _load(path: Path) -> Prediction:
    return Prediction(**torch.load(path, weights_only=True, mmap=True))


def _fault(error: Exception, checkpoint: Checkpoint) -> str:
    if isinstance(error, _NotFinite):
        return str(error)
    # This may go into a published card, where a path has no place.
    reason = str(error).replace(checkpoint.files.name, "the checkpoint").rstrip(".")
    return f"it does not run, though the source does ({reason})"


def _described(
    quality: Quality, source: Model, checkpoint: Checkpoint, batches: list[Batch], text: str
) -> Quality:
    task, files = source.layout.task, checkpoint.files
    size = files.weight_bytes()
    # A checkpoint may lack a source's towers, or hold a tied weight twice.
    weights = min(source.count_all(), checkpoint.model.count_all())
    quality = replace(quality, size=size, bits_per_weight=8 * size / weights, text=text)
    if task:
        quality = replace(quality, tokens=count_tokens(batches), choice=task.choice)
    # A lone file keeps its tokenizer within, where only its runtime reads it.
    if quality.fault or (isinstance(files, LoneFile) and not files.has_tokenizer()):
        return quality
    return with_tokenizer_judged(quality, source, files)
