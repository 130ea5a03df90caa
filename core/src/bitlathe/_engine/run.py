"""One whole run: the checks, the data, the budget, the block loop, and the finished folder."""

import math
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from bitlathe._checkpoint.folder import require_disk_space
from bitlathe._checkpoint.output import Output
from bitlathe._clock import Clock
from bitlathe._data.batches import Batch, Encoder, count_tokens, digest, stack
from bitlathe._engine.allocation import allocate
from bitlathe._engine.loop import quantize_blocks
from bitlathe._failures import explained_failures
from bitlathe._plan.job import Job, with_allocation
from bitlathe._plan.target import require_no_problems
from bitlathe._recipe.record import Provenance, installed_versions
from bitlathe.contracts import Result
from bitlathe.errors import DataError, ProcessError

_SAVING = (
    "lower --max-memory, or on a GPU pass --offload-activations; or else lower --batch-size or "
    "--seqlen, and start again with --overwrite"
)


def run_job(job: Job, folder: Path, overwrite: bool) -> Result:
    world, files, settings, clock = job.world, job.model.files, job.request.settings, Clock()
    require_no_problems(job.plan, settings.force)
    output = Output(
        folder, overwrite, job.model, job.targets, job.plugins, job.catalog, job.request.inputs
    )
    failures = explained_failures(folder, _SAVING) if job.streams else explained_failures(folder)
    with failures, output, ExitStack() as cleanup:
        world.on_leader(output.claim)
        output.announce()
        sequences = _read_calibration(job) if job.streams or job.budget else []
        require_space = partial(output.require_space, max(job.stored_bytes - job.memory, 0))
        world.on_leader(require_space)
        require_disk_space(files.folder, files.bytes_to_download())
        files.download(weights=True)
        provenance = _provenance(job, sequences)
        rules = world.on_leader(lambda: output.begin(job.plan.recipe, provenance))
        world.on_leader(require_space)  # again, as stale blocks may have been dropped
        # The other processes may be on machines that cannot see the output.
        spill = output.spill
        if not world.is_leader:
            spill = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        clock.lap("prepare")

        if job.budget:
            rules = rules or allocate(job, sequences, spill)
            job = with_allocation(job, rules)
            output.targets = job.targets
            counts = Counter(scheme for _, scheme in job.plan.quantized).most_common()
            job.plugins.notice("Chose " + "; ".join(f"{n} x {s}" for s, n in counts) + ".")
            clock.lap("measure")
        finished, is_whole = world.on_leader(lambda: output.lay_out(rules))
        if finished:
            job.plugins.notice(f"Resuming after {len(finished)} finished blocks.")
        if not is_whole:
            each = math.ceil((job.plan.recipe.batch_size or 1) / world.size)
            quantize_blocks(job, stack(world.share(sequences), each), output, finished, spill)
        summary = world.on_leader(
            lambda: output.complete(provenance, clock, settings.trust_remote_code, settings.disable)
        )
    return output.conclude(provenance, summary)


def _read_calibration(job: Job) -> list[Batch]:
    recipe, settings = job.plan.recipe, job.request.settings
    assert recipe.nsamples and recipe.seqlen
    source = job.request.data
    encoder = Encoder(job.model, job.plugins, settings.trust_remote_code)
    sequences = list(islice(encoder.sequences(source, recipe.seqlen), recipe.nsamples))
    tokens = count_tokens(sequences)
    job.plugins.notice(
        f"Calibrating on {tokens:,} tokens in {len(sequences)} sequences of {source}."
    )
    if len(sequences) < job.world.size:
        raise DataError(f"{job.world.size} processes need at least as many sequences.")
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
        budget=job.budget and job.budget.text,
        device=job.plan.device.type,
        versions=installed_versions([*job.plugins.selected, *job.request.packers]),
    )

    def differences(other: Provenance) -> str:
        names = ("revision", "data_digest", "device", "versions")
        return ", ".join(n for n in names if getattr(other, n) != getattr(provenance, n))

    for other in job.world.gather(provenance):
        if changed := differences(other):
            raise ProcessError(f"The processes of this run differ in: {changed}.")
    if job.request.repeats and (changed := differences(job.request.repeats)):
        job.plugins.notice(f"This differs from the recipe's own run in: {changed}.")
    return provenance
