"""Accept the spellings that people have in their scripts for other quantizers."""

_ALIASES = {
    "--output-dir": "--output",
    "--device-map": "--device",
    "--low-gpu-mem-usage": "--offload-activations",
    "--quant-lm-head": "--lm-head",
    "--bs": "--batch-size",
    "--train-bs": "--batch-size",
}
_MODEL = ("--model", "--model-name", "--model-name-or-path")
_LISTS_TO_IGNORE = ("--ignore-layers", "--fp-layers")


def respelled(words: list[str]) -> list[str]:
    result: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return [*result, word, *remaining]
        if not word.startswith("--"):
            result.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in (*_MODEL, *_LISTS_TO_IGNORE) and (value or (value := next(remaining, ""))):
            patterns = [f"--ignore={part.strip()}" for part in value.split(",") if part.strip()]
            result += [value] if flag in _MODEL else patterns
        else:
            result.append(_ALIASES.get(flag, flag) + equals + value)
    return result
