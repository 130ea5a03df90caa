"""The commands."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import bitlathe
from bitlathe._cli.flags import with_option_flags
from bitlathe._plugins.discovery import Catalog
from bitlathe.errors import BitlatheError

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")]
CheckpointName = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A quantized model's folder or Hub id.")
]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback on failure.")]
Device = Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Disable = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out an adapter.")]


def quantize(
    model: ModelName,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="The folder to write.")
    ],
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace a finished output, or a stale unfinished run."),
    ] = False,
    debug: Debug = False,
    **options: Any,
) -> None:
    """Quantize MODEL into OUT. The same command resumes an interrupted run."""
    with _reported(debug, " Run the same command to resume."):
        bitlathe.quantize(model, output, overwrite=overwrite, **options)


def plan(
    model: ModelName,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    debug: Debug = False,
    **options: Any,
) -> None:
    """Show what quantize would do, without reading any weights."""
    with _reported(debug):
        from bitlathe._cli import views

        planned = bitlathe.plan(model, **options)
        if as_json:
            print(json.dumps(views.plan_document(planned), indent=2))
        else:
            views.show_plan(planned, views.console())
        if planned.problems and not options["force"]:
            raise BitlatheError("quantize would stop at the plan's problems, unless given --force.")


def evaluate(
    checkpoint: CheckpointName,
    source: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The original. Default: the recorded one.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Default: held-out built-in text.")
    ] = None,
    dataset_config: Annotated[str | None, typer.Option(help="A Hub data set's config.")] = None,
    dataset_split: Annotated[str | None, typer.Option(help="Its split. Default: test.")] = None,
    dataset_column: Annotated[str | None, typer.Option(help="The column to read.")] = None,
    nsamples: Annotated[int, typer.Option(help="Sequences to score.")] = 16,
    seqlen: Annotated[int | None, typer.Option(help="Their length. Default: 512.")] = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    debug: Debug = False,
) -> None:
    """Compare a checkpoint with its source: perplexity, KL divergence and top-1 agreement."""
    with _reported(debug):
        quality = bitlathe.evaluate(
            checkpoint,
            source=source,
            dataset=dataset,
            dataset_config=dataset_config,
            dataset_split=dataset_split,
            dataset_column=dataset_column,
            nsamples=nsamples,
            seqlen=seqlen,
            device=device,
            trust_remote_code=trust_remote_code,
            disable=disable or (),
        )
    print(f"Tokens scored    {quality.tokens:,} of {dataset or 'held-out built-in text'}")
    print(f"Perplexity       {quality.perplexity:.3f} (source {quality.source_perplexity:.3f})")
    print(f"KL divergence    {quality.kl_divergence:.4f}")
    print(f"Top-1 agreement  {quality.top1_agreement:.1%}")


def generate(
    checkpoint: CheckpointName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    device: Device = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    debug: Debug = False,
) -> None:
    """Print a checkpoint's greedy answer to PROMPT, through its chat template if it has one."""
    with _reported(debug):
        from bitlathe._generate import answer

        print(answer(checkpoint, prompt, max_new_tokens, device, trust_remote_code, disable or ()))


def verify(
    checkpoint: CheckpointName,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    debug: Debug = False,
) -> None:
    """Check a checkpoint in any installed format, and say which runtimes will load it."""
    with _reported(debug):
        from bitlathe._cli import views

        verdict = bitlathe.verify(
            checkpoint, trust_remote_code=trust_remote_code, disable=disable or ()
        )
        if verdict.problems:
            raise BitlatheError("\n".join([f"{checkpoint} is faulty.", *verdict.problems]))
        views.show_verification(verdict, views.console())


def plugins() -> None:
    """List the installed plugins, and say why any of them cannot be used."""
    from rich.console import Console
    from rich.table import Table

    table = Table("Kind", "Name", "From", "Summary", box=None, pad_edge=False)
    for plugin in Catalog().plugins:
        summary = f"BROKEN: {plugin.fault}" if plugin.fault else plugin.manifest.summary
        table.add_row(plugin.kind, plugin.name, plugin.distribution, summary)
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


@contextmanager
def _reported(debug: bool, after_interrupt: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        if isinstance(error, KeyboardInterrupt):
            print(f"Interrupted.{after_interrupt}", file=sys.stderr)
            raise typer.Exit(130) from None
        unexpected = f"{type(error).__name__}: {error} (--debug shows the traceback)"
        print(
            f"Error: {error if isinstance(error, BitlatheError) else unexpected}", file=sys.stderr
        )
        raise typer.Exit(1) from None


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Quantize a Hugging Face language model into a checkpoint that your runtime loads.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    catalog = Catalog()
    for command in (quantize, plan):
        epilog = "A switch is turned off by its --no- form, such as --no-signed-scales."
        app.command(command.__name__, epilog=epilog)(with_option_flags(command, catalog))
    app.command("eval")(evaluate)
    for other in (generate, verify, plugins):
        app.command()(other)
    return app


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    build_app()(prog_name="bitlathe")
