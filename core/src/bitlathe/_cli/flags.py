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
    owners: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    plugins = [plugin for plugin in catalog.with_flags() if plugin.kind in kinds]
    # A flag takes the form that its first owner gives it.
    for plugin in sorted(plugins, key=lambda plugin: not plugin.is_bundled):
        for name, field in plugin.manifest.options.model_fields.items():
            owners[name][plugin.name] = field

    for name, field in settings.items():
        # A plugin's switch keeps its form where the core has since taken its name for a value.
        if not any(map(_is_switch, owners.get(name, {}).values())):
            shown: Any = field.json_schema_extra
            text = field.description or ""
            parameters |= _flags(name, field, text, shown["panel"], shown["metavar"])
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
        for name in owners.keys() & settings.keys():
            if isinstance(given[name], list) and len(given[name]) == 1:
                (given[name],) = given[name]  # as the plugin takes it, and the core too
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
    if _is_switch(field):
        negated = _parameter(_NEGATED + name, bool, flag(f"no_{name}"), hidden=True)
        return {name: _parameter(name, bool, flag(name), **shown), negated.name: negated}
    # Values pass as strings: the options model alone decides what is valid.
    kind = list[str] if list in map(get_origin, kinds) else str
    metavar = metavar or ("NAME" if choices else "N" if int in kinds else "X")
    return {name: _parameter(name, kind, flag(name), metavar=metavar, **shown)}


def _is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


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
