"""The commands that work on models. Each imports torch only when it runs."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer

import bitlathe
from bitlathe._cli.shared import AsJson, Debug, print_json, reported
from bitlathe._support.text import flag
from bitlathe.errors import BitlatheError, RecipeError

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")]
CheckpointName = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A quantized model's folder, file or Hub id.")
]
Folder = Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a finished output, or a stale unfinished run.")
]
Device = Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Disable = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out a plugin.")]


def quantize(
    model: ModelName,
    output: Folder,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
    **options: Any,
) -> None:
    """Quantize MODEL into OUT. The same command resumes an interrupted run."""
    with reported(debug, " Run the same command to resume."):
        from bitlathe._cli import documents

        result = bitlathe.quantize(model, output, overwrite=overwrite, quiet=as_json, **options)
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
            quiet=as_json,
            **options,
        )
        if as_json:
            print_json(documents.of_result(result))


def evaluate(
    checkpoints: Annotated[
        list[str], typer.Argument(metavar="CHECKPOINT...", help="Folders, files or Hub ids.")
    ],
    source: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The original. Default: the recorded one.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Default: held-out built-in text.")
    ] = None,
    dataset_config: Annotated[str | None, typer.Option(help="A Hub data set's config.")] = None,
    dataset_split: Annotated[str | None, typer.Option(help="Its split. Default: test.")] = None,
    dataset_column: Annotated[str | None, typer.Option(help="The column to read.")] = None,
    nsamples: Annotated[
        int | None, typer.Option(min=1, help="Sequences (default: 16), or examples of each task.")
    ] = None,
    seqlen: Annotated[int | None, typer.Option(help="Their length. Default: 512.")] = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES", help="Run these lm-evaluation-harness tasks or files instead."
        ),
    ] = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Compare checkpoints with their source: perplexity, KL divergence and top-1 agreement."""
    with reported(debug):
        from bitlathe._cli import documents
        from bitlathe._console import views
        from bitlathe._jobs.tasks import run_tasks
        from bitlathe._model.files import Access

        text: dict[str, Any] = {"source": source, "dataset": dataset, "seqlen": seqlen}
        text |= {"dataset_config": dataset_config, "dataset_split": dataset_split}
        text |= {"dataset_column": dataset_column}
        if tasks is None:
            text |= {"nsamples": nsamples or 16, "device": device, "disable": disable or ()}
            qualities = bitlathe.compare(checkpoints, trust_remote_code=trust_remote_code, **text)
            scores = [documents.of_quality(quality) for quality in qualities]
        elif given := [name for name, value in text.items() if value is not None]:
            raise RecipeError(f"{flag(given[0])} has no effect with --tasks.")
        else:
            shared = tasks.split(","), nsamples, device, Access(trust_remote_code, disable or ())
            with redirect_stdout(sys.stderr):
                scores = [{"tasks": run_tasks(name, *shared)} for name in checkpoints]
        rows = [{"checkpoint": name, **own} for name, own in zip(checkpoints, scores, strict=True)]
        if as_json:
            print_json(rows)
        else:
            views.show_scores(rows, dataset or "held-out built-in text", views.console())


def generate(
    checkpoint: CheckpointName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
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
            checkpoint, trust_remote_code=trust_remote_code, disable=disable or ()
        )
        if as_json:
            print_json(asdict(verdict) | {"runtimes": documents.of_runtimes(verdict.runtimes)})
        if verdict.problems:
            raise BitlatheError("\n".join([f"{checkpoint} is faulty.", *verdict.problems]))
        if not as_json:
            views.show_verification(verdict, views.console())
