"""The application: its commands, and the other spellings of their flags."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from bitlathe._cli import commands, eval_command, plugin_commands
from bitlathe._cli.flags import with_option_flags
from bitlathe._cli.habits import translate_flags
from bitlathe._cli.shared import Command, Group
from bitlathe._plugins.discovery import KINDS, Catalog
from bitlathe._recipe.settings import Settings

_EPILOG = "A switch is turned off by its --no- form, such as --no-signed-scales."


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"bitlathe {version('bitlathe')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Print the version, and exit.", callback=_print_version)


def _top_flags(_: Annotated[bool, _VERSION] = False) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Quantize a Hugging Face language model into a checkpoint that your runtime loads.",
        cls=Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.callback()(_top_flags)
    catalog = Catalog()
    for command in (commands.quantize, commands.plan):
        flagged = with_option_flags(command, Settings.model_fields, catalog, KINDS)
        app.command(command.__name__, epilog=_EPILOG, cls=Command)(flagged)
    convert = with_option_flags(commands.convert, {}, catalog, ("packer", "listener"))
    app.command("convert", cls=Command)(convert)
    app.command("eval", cls=Command)(eval_command.evaluate)
    for other in (commands.generate, commands.verify):
        app.command(cls=Command)(other)
    app.add_typer(plugin_commands.build_group(), name="plugins")
    return app


def run_app() -> None:
    if not sys.stderr.isatty() or "--quiet" in sys.argv:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    build_app()(translate_flags(sys.argv[1:]), prog_name="bitlathe")
