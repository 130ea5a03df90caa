"""The public surface as lines of text. Run it to print them."""

import importlib
import inspect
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


if __name__ == "__main__":
    for name, words in sorted(surface().items()):
        print(f"{name}:", *words)
