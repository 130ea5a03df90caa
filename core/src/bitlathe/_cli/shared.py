"""The flags and the error handling that commands have in common."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from bitlathe._cli.signals import INTERRUPTED, unwind_on_interrupt
from bitlathe.errors import BitlatheError

Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback on failure.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print no progress and no notices.")]
Device = Annotated[
    str | None, typer.Option(metavar="DEVICE", help="Default: a GPU if there is one.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Disable = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out a plugin.")]
RANK = os.environ.get("RANK", "0") if os.environ.get("WORLD_SIZE", "1") != "1" else "0"


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Its help gives a switch no type, since a switch takes no value."""
        return _without_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A flag that takes one value is refused twice, where the last would win unseen."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise typer.BadParameter("it is given twice, and takes one value", ctx, option)
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))


def _without_switch_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def print_json(document: Any) -> None:
    if RANK == "0":
        print(json.dumps(document, indent=2))


@contextmanager
def reported(debug: bool, after_interrupt: str = "", needs_torch: bool = True) -> Iterator[None]:
    try:
        if needs_torch:
            import_module("bitlathe._api")
        unwind_on_interrupt()
        yield
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        if isinstance(error, KeyboardInterrupt):
            print(f"Interrupted.{after_interrupt}", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None
        unexpected = f"{type(error).__name__}: {error} (--debug shows the traceback)"
        title = "Error" if RANK == "0" else f"Error in process {RANK}"
        print(
            f"{title}: {error if isinstance(error, BitlatheError) else unexpected}", file=sys.stderr
        )
        raise typer.Exit(1) from None
