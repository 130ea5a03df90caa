"""The application: its commands, and the other spellings of their flags."""

import io
import os
import sys

import typer

from bitlathe._cli import commands, plugin_commands
from bitlathe._cli.flags import with_option_flags
from bitlathe._cli.habits import translate_flags
from bitlathe._plugins.discovery import KINDS, Catalog
from bitlathe._recipe.settings import Settings

_EPILOG = "A switch is turned off by its --no- form, such as --no-signed-scales."


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Quantize a Hugging Face language model into a checkpoint that your runtime loads.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    catalog = Catalog()
    for command in (commands.quantize, commands.plan):
        flagged = with_option_flags(command, Settings.model_fields, catalog, KINDS)
        app.command(command.__name__, epilog=_EPILOG)(flagged)
    app.command("convert")(with_option_flags(commands.convert, {}, catalog, ("packer", "listener")))
    app.command("eval")(commands.evaluate)
    for other in (commands.generate, commands.verify):
        app.command()(other)
    app.add_typer(plugin_commands.build_group(), name="plugins")
    return app


def run_app() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    build_app()(translate_flags(sys.argv[1:]), prog_name="bitlathe")
