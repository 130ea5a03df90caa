"""The commands that work on models. Each imports torch only when it runs."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import bitlathe
from bitlathe._cli.shared import AsJson, Debug, Device, Disable, Quiet, Trust, print_json, reported
from bitlathe.errors import BitlatheError

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model or a LoRA: a folder or a Hub id.")
]
CheckpointName = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A quantized model's folder, file or Hub id.")
]
Folder = Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a finished output, or a stale unfinished run.")
]


def quantize(
    model: ModelName,
    output: Folder,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
    debug: Debug = False,
    **options: Any,
) -> None:
    """Quantize MODEL into OUT. The same command resumes an interrupted run."""
    with reported(debug, " Run the same command to resume."):
        from bitlathe._cli import documents

        quiet = quiet or as_json
        result = bitlathe.quantize(model, output, overwrite=overwrite, quiet=quiet, **options)
        if as_json:
            print_json(documents.of_result(result))


def plan(model: ModelName, as_json: AsJson = False, debug: Debug = False, **options: Any) -> None:
    """Show what quantize would do, without reading any weights."""
    with reported(debug):
        from bitlathe._cli import documents
        from bitlathe._console import views

        planned = bitlathe.plan(model, **options)
        if as_json:
            print_json(documents.of_plan(planned))
        else:
            views.show_plan(planned, views.console())
        if planned.problems and not options["force"]:
            raise BitlatheError("quantize would stop at the plan's problems, unless given --force.")


def convert(
    checkpoint: CheckpointName,
    output: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="One, or several joined by commas.")],
    lossy: Annotated[
        bool, typer.Option("--lossy", help="Round what the format cannot hold, and report it.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Go on although runtimes would refuse the result.")
    ] = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    as_json: AsJson = False,
    debug: Debug = False,
    **options: Any,
) -> None:
    """Write a checkpoint in another format, without quantizing again."""
    with reported(debug):
        from bitlathe._cli import documents

        options |= {"force": force, "trust_remote_code": trust_remote_code, "disable": disable}
        result = bitlathe.convert(
            checkpoint,
            output,
            format=format,
            lossy=lossy,
            overwrite=overwrite,
            quiet=quiet or as_json,
            **options,
        )
        if as_json:
            print_json(documents.of_result(result))


def generate(
    checkpoint: CheckpointName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The longest answer.")
    ] = 64,
    device: Device = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Print a checkpoint's greedy answer to PROMPT, through its chat template if it has one."""
    with reported(debug):
        from bitlathe._jobs.generate import answer
        from bitlathe._model.files import Access

        text = answer(
            checkpoint, prompt, max_new_tokens, device, Access(trust_remote_code, disable or ())
        )
        if as_json:
            print_json({"text": text})
        else:
            print(text)


def verify(
    checkpoint: CheckpointName,
    runtime: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also run it in this runtime, and compare every step."),
    ] = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Check a checkpoint in any installed format, and say which runtimes will load it."""
    with reported(debug):
        from bitlathe._cli import documents
        from bitlathe._console import views

        verdict = bitlathe.verify(
            checkpoint, runtime=runtime, trust_remote_code=trust_remote_code, disable=disable or ()
        )
        if as_json:
            print_json(asdict(verdict) | {"runtimes": documents.of_runtimes(verdict.runtimes)})
        if verdict.problems and not verdict.checks:
            raise BitlatheError("\n".join([f"{checkpoint} is faulty.", *verdict.problems]))
        if not as_json:
            views.show_verification(verdict, views.console())
        if verdict.problems:
            raise BitlatheError(f"{runtime} does not run {checkpoint} as it should.")
