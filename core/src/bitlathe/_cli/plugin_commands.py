"""`bitlathe plugins`: list them, start a new one, or check one."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from bitlathe._cli.shared import AsJson, Command, Debug, Group, print_json, reported
from bitlathe._plugins.discovery import Catalog
from bitlathe.errors import PluginError

Name = Annotated[str, typer.Argument(metavar="NAME", help="What users call it.")]


def build_group() -> typer.Typer:
    group = typer.Typer(cls=Group)
    group.callback(invoke_without_command=True)(show)
    group.command(cls=Command)(new)
    group.command(cls=Command)(check)
    return group


def show(context: typer.Context, as_json: AsJson = False) -> None:
    """List the installed plugins, and say why any of them cannot be used."""
    if context.invoked_subcommand:
        if as_json:
            raise typer.BadParameter("put --json after the subcommand")
        return
    from rich.console import Console
    from rich.table import Table

    table, rows = Table("Kind", "Name", "From", "Summary", box=None, pad_edge=False), []
    for plugin in Catalog().plugins:
        summary = f"BROKEN: {plugin.fault}" if plugin.fault else plugin.manifest.summary
        row = {name: getattr(plugin, name) for name in ("kind", "name", "distribution")}
        table.add_row(*row.values(), summary)
        rows.append(row | {"summary": summary, "fault": plugin.fault})
    if as_json:
        print_json(rows)
    else:
        Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


def new(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="algorithm, observer, packer, adapter or step.")
    ],
    name: Name,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    debug: Debug = False,
) -> None:
    """Write a small working plugin, with its tests, to start from."""
    with reported(debug, needs_torch=False):
        from bitlathe._scaffold import write_plugin

        write_plugin(kind.lower(), name, output)
        folder = shlex.quote(str(output.absolute()))
        print(f"Wrote {output}. Next:\n  pip install -e {folder}\n  bitlathe plugins check {name}")


def check(
    name: Name,
    kind: Annotated[str | None, typer.Option(help="If two kinds of plugin have that name.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--on", metavar="MODEL", help="A small model to check an adapter on."),
    ] = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Run the conformance suite for an installed plugin."""
    with reported(debug):
        from bitlathe.testing import checks

        failures = {}
        for title, run in checks(name, kind, model).items():
            try:
                run()
                failures[title] = ""
            except Exception as error:
                if debug:
                    raise
                failures[title] = str(error) or type(error).__name__
            if not as_json:
                print(
                    f"FAILED  {title}: {failures[title]}" if failures[title] else f"passed  {title}"
                )
        if as_json:
            print_json([{"check": k, "failure": v or None} for k, v in failures.items()])
        if count := sum(map(bool, failures.values())):
            raise PluginError(f"{name} fails {count} of {len(failures)} checks.")
