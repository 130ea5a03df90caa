"""The public surface as lines of text. Run it to print them, or with `positions` their order."""

import importlib
import inspect
import sys
from pathlib import Path

import typer

from bitlathe import hooks
from bitlathe._cli.app import build_app

ROOT = Path(__file__).resolve().parents[1]


def public_modules():
    for source in ROOT.glob("[cop]*/**/src"):
        for path in source.rglob("*.py"):
            parts = [p for p in path.relative_to(source).with_suffix("").parts if p != "__init__"]
            is_manifest = len(parts) == 1 and parts != ["bitlathe"]
            if not is_manifest and not any(part.startswith("_") for part in parts):
                yield importlib.import_module(".".join(parts))


def hook_specs():
    return {n.removeprefix("bitlathe_"): f for n, f in vars(hooks).items() if "bitlathe_" in n}


def commands(group=None, name="bitlathe"):
    group = group or typer.main.get_command(build_app())
    yield name, group
    for word, command in getattr(group, "commands", {}).items():
        yield from commands(command, f"{name} {word}")


def surface():
    """Each public callable, class, hook and command, with the names that it takes or has."""
    found = {f"hook {name}": _arguments(spec) for name, spec in hook_specs().items()}
    for name, command in commands():
        found[name] = [word for p in command.params if not p.hidden for word in p.opts]
    for module in public_modules():
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    return found


def positions():
    """The arguments that each public function and constructor takes by position, in order."""
    found = {}
    for module in public_modules():
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else {}
            callables = {f"{name}.{key}": getattr(value, key) for key in members if key[0] != "_"}
            for key, function in {name: value, **callables}.items():
                if _is_ours(function):
                    found[f"{module.__name__}.{key}"] = _positional(function)
    return found


def _is_ours(value):
    has_signature = inspect.isroutine(value) or "__init__" in getattr(value, "__dict__", ())
    return has_signature and (getattr(value, "__module__", None) or "").startswith("bitlathe")


def _positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"]


def _described(name, value):
    if not inspect.isclass(value):
        return {name: _arguments(value) if inspect.isfunction(value) else []}
    ours = [base for base in value.__mro__ if base.__module__.startswith("bitlathe")]
    members = [key for base in ours for key in (*inspect.get_annotations(base), *vars(base))]
    members = [key for key in dict.fromkeys(members) if not key.startswith(("_", "model_"))]
    methods = {key: getattr(value, key, None) for key in members}
    return {name: members} | {
        f"{name}.{key}": _arguments(method)
        for key, method in methods.items()
        if inspect.isfunction(method) or inspect.ismethod(method)
    }


def _arguments(function):
    """One that a caller must give ends in `!`."""
    return [
        name + "!" * (p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        for name, p in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def breaks(released, current):
    """What would stop a program written against `released`."""
    for name, before in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        old, new = ({word.rstrip("!") for word in words} for words in (before, current[name]))
        yield from (f"{name} has lost {word}" for word in sorted(old - new))
        # A hook may gain arguments, since an implementation names only those that it needs.
        if not name.startswith("hook "):
            needed = [word for word in current[name] if word.endswith("!") and word not in before]
            yield from (f"{name} now needs {word[:-1]}" for word in needed)


def reorderings(released, current):
    """New arguments go last. One that moves, or becomes keyword-only, breaks calls by position."""
    for name, before in released.items():
        after = current.get(name, [])
        if after[: len(before)] != before:
            yield f"{name} took ({', '.join(before)}), and takes ({', '.join(after)})"


if __name__ == "__main__":
    listing = positions if sys.argv[1:] == ["positions"] else surface
    for name, words in sorted(listing().items()):
        print(f"{name}:", *words)
