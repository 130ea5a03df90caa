"""Accept the spellings that people have in their scripts for other quantizers."""

from collections.abc import Callable

from bitlathe._plugins.discovery import Catalog

_ALIASES = {
    "--output-dir": "--output",
    "--low-gpu-mem-usage": "--offload-activations",
    "--quant-lm-head": "--lm-head",
    "--bs": "--batch-size",
    "--train-bs": "--batch-size",
}


def _ignored(value: str) -> list[str]:
    return [f"--ignore={part.strip()}" for part in value.split(",") if part.strip()]


def _device(value: str) -> list[str]:
    return [] if value == "auto" else ["--device", f"cuda:{value}" if value.isdigit() else value]


def _formats(value: str) -> list[str]:
    aliases = {
        alias: [packer.name, *flags]
        for packer in Catalog().working("packer")
        for alias, flags in packer.manifest.aliases.items()
    }
    parts = [aliases.get(name.lower(), [name]) for name in value.split(",")]
    return ["--format", ",".join(p[0] for p in parts), *(flag for p in parts for flag in p[1:])]


_WITH_A_VALUE: dict[str, Callable[[str], list[str]]] = {
    **dict.fromkeys(("--model", "--model-name", "--model-name-or-path"), lambda value: [value]),
    **dict.fromkeys(("--ignore-layers", "--fp-layers"), _ignored),
    "--device-map": _device,
    "--format": _formats,
}


def translate_flags(words: list[str]) -> list[str]:
    result, remaining = [], list(words)
    while remaining and remaining[0] != "--":
        word = remaining.pop(0)
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in _WITH_A_VALUE and (equals or remaining):
            result += _WITH_A_VALUE[flag](value if equals else remaining.pop(0))
        elif word.startswith("--"):
            result.append(_ALIASES.get(flag, flag) + equals + value)
        else:
            result.append(word)
    return result + remaining
