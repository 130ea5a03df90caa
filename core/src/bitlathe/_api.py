"""The Python API. The command line is a thin shell over it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.load import materialize
from bitlathe._checkpoint.verify import open_to_run, verify_checkpoint
from bitlathe._checkpoint.writer import Destination
from bitlathe._console.progress import Progress
from bitlathe._engine.device import choose_device
from bitlathe._jobs import convert as converting
from bitlathe._jobs import evaluate as evaluating
from bitlathe._jobs import quantize as quantizing
from bitlathe._model.files import Access, Location
from bitlathe.contracts import DataSource, Plan, Quality, Result, Verification
from bitlathe.errors import RecipeError


def quantize(
    model: Location,
    output: Location,
    *,
    overwrite: bool = False,
    quiet: bool = False,
    listeners: Sequence[object] = (),
    **options: Any,
) -> Result:
    """Quantize a model folder or Hub id into `output`, resuming an unfinished run there.

    `options` are the command's flags with underscores, such as `algo="gptq", group_size=64`.
    `dataset` may also be a list of rows, and `recipe` a parsed config. `listeners` are objects
    that implement listener hooks.
    """
    with Progress(quiet) as progress:
        folder = Path(output).expanduser()
        return quantizing.quantize(model, folder, overwrite, options, [*listeners, progress])


def plan(model: Location, **options: Any) -> Plan:
    """What `quantize` would do with the same options, from the config and tensor headers alone."""
    return quantizing.plan(model, options)


def convert(
    checkpoint: Location,
    output: Location,
    *,
    format: str,
    lossy: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    listeners: Sequence[object] = (),
    **options: Any,
) -> Result:
    """Write a checkpoint's codes in another format. Only with `lossy` may any weight change.

    `options` are `force`, `trust_remote_code`, `disable`, and those of the packer and listeners.
    """
    keywords = {"format": format, "lossy": lossy, **options}
    with Progress(quiet) as progress:
        destination = Destination(Path(output).expanduser(), overwrite)
        return converting.convert(checkpoint, destination, keywords, [*listeners, progress])


def evaluate(checkpoint: Location, **options: Any) -> Quality:
    """`compare` for one checkpoint."""
    return compare([checkpoint], **options)[0]


def compare(
    checkpoints: Sequence[Location],
    *,
    source: Location | None = None,
    dataset: Any = None,
    dataset_config: str | None = None,
    dataset_split: str | None = None,
    dataset_column: str | None = None,
    nsamples: int = 16,
    seqlen: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    disable: Sequence[str] = (),
) -> list[Quality]:
    """Score checkpoints against their source model, on the same text, which none has seen.

    `seqlen` defaults to 512, or to the model's limit if that is lower.
    """
    if not checkpoints or isinstance(checkpoints, str):
        raise RecipeError("compare takes a list of checkpoints.")
    rows = list(dataset) if hasattr(dataset, "__next__") else dataset  # it is read twice
    data = DataSource(rows, dataset_config, dataset_split, dataset_column, held_out=True)
    chosen, access = choose_device(device), Access(trust_remote_code, disable)
    return evaluating.evaluate(checkpoints, source, data, nsamples, seqlen, chosen, access)


def load(
    checkpoint: Location,
    *,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    disable: Sequence[str] = (),
) -> Any:
    """A transformers model with the checkpoint's weights dequantized. It saves no memory.

    `dtype` defaults to float32 on a CPU, and to the model's own type elsewhere.
    """
    chosen = choose_device(device)
    opened = open_to_run(checkpoint, Access(trust_remote_code, disable))
    return materialize(opened, chosen, dtype)


def verify(
    checkpoint: Location, *, trust_remote_code: bool = False, disable: Sequence[str] = ()
) -> Verification:
    """Check a checkpoint in any installed format. It is sound if `problems` is empty."""
    return verify_checkpoint(checkpoint, Access(trust_remote_code, disable))
