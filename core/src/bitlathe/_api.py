"""The Python API. The command line is a thin shell over it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.load import materialize
from bitlathe._checkpoint.verify import open_to_run, verify_checkpoint
from bitlathe._checkpoint.writer import Destination
from bitlathe._console.progress import Notices, Progress
from bitlathe._engine.device import choose_device
from bitlathe._jobs import convert as converting
from bitlathe._jobs import evaluate as evaluating
from bitlathe._jobs import quantize as quantizing
from bitlathe._jobs.in_runtime import verify_in_runtime
from bitlathe._model.files import Access, Location
from bitlathe._model.source import Source
from bitlathe.contracts import DataSource, Plan, Quality, Result, Verification
from bitlathe.errors import RecipeError


def quantize(
    model: Source,
    output: Location,
    *,
    overwrite: bool = False,
    quiet: bool = False,
    listeners: Sequence[object] = (),
    **options: Any,
) -> Result:
    """Quantize a model into `output`, resuming an unfinished run there.

    `model` is a folder or a Hub id, of a model or of a LoRA. It may also be a transformers model,
    which is neither changed nor copied. Its tokenizer then comes from where it was loaded from,
    unless you pass `tokenizer=`.

    `options` are the command's flags with underscores. `dataset` may also be a list of rows, and
    `recipe` a parsed config. `listeners` are objects that implement listener hooks.

    >>> result = bitlathe.quantize("HuggingFaceTB/SmolLM2-135M", "out", group_size=32, nsamples=8)
    >>> print(result.plan.output_bytes, result.quality.verdict)
    """
    with Progress(quiet) as progress:
        folder = Path(output).expanduser()
        return quantizing.quantize(model, folder, overwrite, options, [*listeners, progress])


def plan(model: Source, **options: Any) -> Plan:
    """What `quantize` would do with the same options, from the config and tensor headers alone.

    >>> plan = bitlathe.plan("HuggingFaceTB/SmolLM2-135M", scheme="FP8_DYNAMIC")
    >>> print([runtime.name for runtime in plan.runtimes if not runtime.refusal])
    """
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

    >>> bitlathe.convert("out", "out-gptq", format="auto_gptq")
    """
    keywords = {"format": format, "lossy": lossy, **options}
    with Progress(quiet) as progress:
        destination = Destination(Path(output).expanduser(), overwrite)
        return converting.convert(checkpoint, destination, keywords, [*listeners, progress])


def evaluate(checkpoint: Location, **options: Any) -> Quality:
    """`compare` for one checkpoint.

    >>> quality = bitlathe.evaluate("out", dataset=["Text of your own, to score it on."])
    >>> print(quality.kl_divergence, quality.kl_standard_error)
    """
    return compare([checkpoint], **options)[0]


def compare(
    checkpoints: Sequence[Location],
    *,
    source: Source | None = None,
    lora: Location | None = None,
    dataset: Any = None,
    dataset_config: str | None = None,
    dataset_split: str | None = None,
    dataset_column: str | None = None,
    nsamples: int = 16,
    seqlen: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    disable: Sequence[str] = (),
    quiet: bool = False,
) -> list[Quality]:
    """Score checkpoints against their source model, on the same text, which none has seen.

    `source` defaults to the one that they record, and `lora` is merged into a given one. `seqlen`
    defaults to 512, or to the model's limit if that is lower. A model with a `Task` may take many
    short texts for each sample instead.

    >>> for quality in bitlathe.compare(["out", "out-gptq"], nsamples=4):
    ...     print(quality.size, quality.kl_p99)
    """
    if not checkpoints or isinstance(checkpoints, str):
        raise RecipeError("compare takes a list of checkpoints.")
    rows = list(dataset) if hasattr(dataset, "__next__") else dataset  # it is read twice
    data = DataSource(rows, dataset_config, dataset_split, dataset_column, held_out=True)
    chosen, access = choose_device(device), Access(trust_remote_code, disable)
    listeners = [] if quiet else [Notices()]
    return evaluating.evaluate(
        checkpoints, source, lora, data, nsamples, seqlen, chosen, access, listeners
    )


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

    >>> model = bitlathe.load("out", device="cpu")
    """
    chosen = choose_device(device)
    opened = open_to_run(checkpoint, Access(trust_remote_code, disable))
    return materialize(opened, chosen, dtype)


def verify(
    checkpoint: Location,
    *,
    runtime: str | None = None,
    trust_remote_code: bool = False,
    disable: Sequence[str] = (),
) -> Verification:
    """Check a checkpoint in any installed format. It is sound if `problems` is empty.

    With `runtime`, it is also run there, and `checks` says how each step of that compares.

    >>> assert not bitlathe.verify("out").problems
    """
    access = Access(trust_remote_code, disable)
    if runtime is None:
        return verify_checkpoint(checkpoint, access)
    return verify_in_runtime(checkpoint, access, runtime)
