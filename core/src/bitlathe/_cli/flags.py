"""Turn the core's and the plugins' option models into a command's flags."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from rich.markup import escape

from bitlathe._plugins.discovery import Catalog
from bitlathe._recipe.settings import Settings


def add_option_flags(command: Callable[..., None], catalog: Catalog) -> None:
    """Replace the command's `**options` by one flag per option. A flag not given is None."""
    signature = inspect.signature(command)
    parameters = {n: p for n, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    for name, field in Settings.model_fields.items():
        extra: Any = field.json_schema_extra
        parameters[name] = _flag(name, field, field.description, extra["panel"], extra["metavar"])

    owners = defaultdict(list)
    for plugin in (plugin for plugin in catalog.plugins if not plugin.fault):
        for name, field in plugin.manifest.options.model_fields.items():
            owners[name].append((plugin.name, field))
    for name, owned in owners.items():
        panel = f"Options of {' and '.join(owner for owner, _ in owned)}"
        field = owned[0][1]
        defaults = {owner: _show(f.default) for owner, f in owned if f.default is not None}
        shown = [f"{value} ({owner})" for owner, value in defaults.items()]
        default = ", ".join(shown if len(set(defaults.values())) > 1 else set(defaults.values()))
        text = f"{field.description or ''} Default: {default}." if default else field.description
        parameters.setdefault(name, _flag(name, field, text, panel, None))
    command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: p.annotation for name, p in parameters.items()}


def _flag(
    name: str, field: FieldInfo, text: str | None, panel: str, metavar: str | None
) -> inspect.Parameter:
    # Values pass as strings: the options model alone decides what is valid.
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    spelled = name.replace("_", "-")
    declaration = f"--{spelled}"
    annotation: Any = list[str] if get_origin(field.annotation) is list else str
    if bool in kinds:
        annotation = bool
        declaration += (
            "" if field.default is False and not panel.startswith("Options") else f"/--no-{spelled}"
        )
    else:
        metavar = metavar or ("NAME" if choices else "N" if int in kinds else "X")
        # Choices in the metavar would squeeze the flags' names out of a narrow terminal.
        text = f"[{' | '.join(choices)}] {text or ''}" if choices else text
    option = typer.Option(
        declaration,
        help=escape(text or ""),
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[annotation | None, option],
    )


def _show(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
