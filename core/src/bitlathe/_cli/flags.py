"""Turn the core's and the plugins' option models into a command's flags."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from rich.markup import escape

from bitlathe._plugins.discovery import Catalog
from bitlathe._support.text import flag

_NEGATED = "negated__"


def with_option_flags(
    command: Callable[..., None],
    settings: Mapping[str, FieldInfo],
    catalog: Catalog,
    kinds: Iterable[str],
) -> Callable[..., None]:
    """`command` with one flag per option in place of its `**options`. A flag not given is None."""
    signature = inspect.signature(command)
    parameters = {n: p for n, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    for name, field in settings.items():
        extra: Any = field.json_schema_extra
        parameters |= _flags(name, field, field.description or "", extra["panel"], extra["metavar"])

    owners: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    plugins = [plugin for kind in kinds for plugin in catalog.working(kind)]
    # A flag takes the form that its first owner gives it.
    plugins.sort(key=lambda plugin: not plugin.is_bundled)
    for plugin in plugins:
        for name, field in plugin.manifest.options.model_fields.items():
            owners[name][plugin.name] = field
    for name, fields in owners.items():
        if name not in parameters:
            field, panel = next(iter(fields.values())), f"Options of {' and '.join(fields)}"
            text = (field.description or "") + _defaults(fields)
            parameters |= _flags(name, field, text, panel, None)

    def flagged(**given: Any) -> None:
        for name in [name.removeprefix(_NEGATED) for name in given if name.startswith(_NEGATED)]:
            if given.pop(_NEGATED + name):
                if given[name]:
                    raise typer.BadParameter(f"{flag(name)} is both turned on and turned off")
                given[name] = False
        command(**given)

    flagged.__doc__ = command.__doc__
    flagged.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    flagged.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    return flagged


def _flags(
    name: str, field: FieldInfo, text: str, panel: str, metavar: str | None
) -> dict[str, inspect.Parameter]:
    # Choices and --no- forms stay out of the help's name columns, which a narrow terminal cuts.
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    text = f"[{' | '.join(choices)}] {text}" if choices else text
    shown = {"help": escape(text), "rich_help_panel": panel, "show_default": False}
    if bool in kinds:
        negated = _parameter(_NEGATED + name, bool, flag(f"no_{name}"), hidden=True)
        return {name: _parameter(name, bool, flag(name), **shown), negated.name: negated}
    # Values pass as strings: the options model alone decides what is valid.
    kind = list[str] if get_origin(field.annotation) is list else str
    metavar = metavar or ("NAME" if choices else "N" if int in kinds else "X")
    return {name: _parameter(name, kind, flag(name), metavar=metavar, **shown)}


def _parameter(name: str, kind: Any, spelling: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(spelling, **settings)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _defaults(fields: dict[str, FieldInfo]) -> str:
    shown = {
        owner: ("off", "on")[field.default]
        if isinstance(field.default, bool)
        else str(field.default)
        for owner, field in fields.items()
        if field.default is not None and not field.is_required() and not field.default_factory
    }
    if len(set(shown.values())) > 1:
        return f" Default: {', '.join(f'{value} ({owner})' for owner, value in shown.items())}."
    return "".join(f" Default: {value}." for value in set(shown.values()))
