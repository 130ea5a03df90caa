"""One whole run: the checks, the data, the block loop, and the finished folder."""

import errno
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from bitlathe._checkpoint.folder import (
    check_destination,
    require_disk_space,
    write_json,
)
from bitlathe._checkpoint.shards import Shards
from bitlathe._checkpoint.verify import verify_checkpoint
from bitlathe._checkpoint.workspace import Workspace
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest, stack
from bitlathe._data.sources import DataSource
from bitlathe._engine.loop import quantize_blocks
from bitlathe._plan.job import Job
from bitlathe._plugins.selection import is_out_of_memory
from bitlathe._recipe.record import (
    PYTHON_DATA,
    RECORD_FILE,
    Provenance,
    Record,
    Report,
    installed_versions,
)
from bitlathe._text import some
from bitlathe.contracts import Result
from bitlathe.errors import (
    BitlatheError,
    DataError,
    ModelError,
    OutOfMemoryError,
    OutputError,
    PluginError,
    RecipeError,
)

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A source's own copies of these would describe another checkpoint than ours.
_STALE_FILES = {
    RECORD_FILE,
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
}


def run_job(job: Job, output: Path, overwrite: bool) -> Result:
    plan, files = job.plan, job.model.files
    if plan.problems and not job.request.settings.force:
        raise RecipeError(" ".join(plan.problems) + " Pass --force to go on all the same.")
    check_destination(output, files.folder)
    side_files = [name for name in files.side_files() if name not in _STALE_FILES]
    config_files = job.plugins.call("name_config_files") or []
    tensors = {name: spec for unit in job.units.values() for name, spec in unit.tensors.items()}

    with explained_failures(output), Workspace(output, tensors, overwrite) as workspace:
        workspace.check_names([*side_files, *config_files, RECORD_FILE, "config.json"])
        job.plugins.call("run_started", plan=plan)
        files.download(weights=False)
        sequences = _read_calibration(job) if job.streams else []
        require_disk_space(workspace.folder, workspace.bytes_to_reserve())
        require_disk_space(files.folder, files.bytes_to_download())
        files.download(weights=True)
        provenance = _provenance(job, sequences)
        workspace.begin(plan.recipe, provenance)
        if workspace.finished:
            job.plugins.notice(f"Resuming after {len(workspace.finished)} finished blocks.")
        if not workspace.is_whole:
            batches = stack(sequences, plan.recipe.batch_size or 1)
            quantize_blocks(job, batches, workspace, workspace.spill)
        report = _report(job, workspace)
        if not workspace.is_whole:
            record = Record(recipe=plan.recipe, provenance=provenance, report=report)
            _complete(job, workspace.shards, side_files, config_files, record)
        workspace.publish()

    for message, layers in report.notes.items():
        job.plugins.notice(f"{some(layers)}: {message}.")
    result = Result(
        output, plan, provenance.calibration_tokens, report.tokens_per_expert, report.notes
    )
    job.plugins.call("run_finished", result=result)
    return result


def _read_calibration(job: Job) -> list[Batch]:
    recipe, settings = job.plan.recipe, job.request.settings
    assert recipe.nsamples and recipe.seqlen
    dataset = recipe.dataset if settings.dataset is None else settings.dataset
    if isinstance(dataset, str) and dataset == PYTHON_DATA:
        raise DataError("The recipe's data was given in Python: pass it again as the dataset.")
    source = DataSource(dataset, recipe.dataset_config, recipe.dataset_split, recipe.dataset_column)
    encoder = Encoder(job.model, job.plugins, settings.trust_remote_code)
    sequences = list(islice(encoder.sequences(source, recipe.seqlen), recipe.nsamples))
    tokens = count_tokens(sequences)
    job.plugins.notice(
        f"Calibrating on {tokens:,} tokens in {len(sequences)} sequences of {source}."
    )
    if len(sequences) < recipe.nsamples:
        job.plugins.notice(
            f"That is all there is, and less than the {recipe.nsamples} x {recipe.seqlen} asked "
            "for. More text would give a better result."
        )
    return sequences


def _provenance(job: Job, sequences: list[Batch]) -> Provenance:
    provenance = Provenance(
        source=job.plan.model,
        revision=job.model.files.revision(),
        data_digest=digest(sequences) if sequences else None,
        calibration_tokens=count_tokens(sequences),
        device=job.plan.device.type,
        versions=installed_versions(job.plugins.selected),
    )
    if earlier := job.request.repeats:
        names = ("revision", "data_digest", "device", "versions")
        if changed := [n for n in names if getattr(earlier, n) != getattr(provenance, n)]:
            job.plugins.notice(f"This differs from the recipe's own run in: {', '.join(changed)}.")
    return provenance


def _report(job: Job, workspace: Workspace) -> Report:
    notes: dict[str, list[str]] = defaultdict(list)
    experts: dict[str, int] = {}
    for record in workspace.finished.values():
        experts |= record.tokens_per_expert
        for message, layers in record.notes.items():
            notes[message] += layers
    return Report(
        quantized_share=job.plan.quantized_share,
        bits_per_weight=job.plan.bits_per_weight,
        tokens_per_expert=experts,
        notes=notes,
    )


def _complete(
    job: Job, shards: Shards, side_files: list[str], config_files: list[str], record: Record
) -> None:
    """Add everything but the weights, and check the whole as any other checkpoint."""
    folder, files, settings = shards.folder, job.model.files, job.request.settings
    for name in side_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files.folder / name, folder / name)
    documents: dict[str, Any] = dict.fromkeys(config_files, job.config)
    documents[RECORD_FILE] = record.model_dump(mode="json")
    documents["config.json"] = {**files.config, "quantization_config": job.config}
    for name, document in documents.items():
        write_json(folder / name, document)
    verdict = verify_checkpoint(folder, settings.trust_remote_code, settings.disable)
    if verdict.problems:
        raise PluginError(
            f"The {job.request.packer} wrote a faulty checkpoint: {' '.join(verdict.problems)}"
        )


@contextmanager
def explained_failures(folder: Path) -> Iterator[None]:
    """Turn what can go wrong anywhere in a run into our own errors."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, PluginError) else error
        if cause and is_out_of_memory(cause):
            raise OutOfMemoryError(
                "Out of memory: lower --max-memory, --batch-size or --seqlen, or on a GPU pass "
                "--offload-activations."
            ) from error
        if (
            isinstance(cause, OSError)
            and cause.errno
            and (cause is error or cause.errno in _DISK_FULL)
        ):
            raise OutputError(
                f"Cannot write to {folder} ({cause.strerror}): make room or fix its permissions, "
                "then run the same command, which goes on from the last finished block."
            ) from error
        if isinstance(error, BitlatheError):
            raise
        raise ModelError(f"The model failed to run: {type(error).__name__}: {error}") from error
