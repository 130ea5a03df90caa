"""Find the layers that turn a tower's features into embeddings for the language model."""

import re

from torch import nn

from bitlathe.contracts import Layout

_PROJECTOR = re.compile(r"(projector|connector|merger|merger_list\.\d+)$")


def find_projectors(layout: Layout, language_model: str) -> list[str]:
    """None at all, unless each is sure to be the last thing on its way to the stream."""
    model, found = layout.model, []
    hidden = model.config.get_text_config().hidden_size
    # A loose vector of that width, such as a learned newline, joins the stream by itself.
    for module in (model, model.base_model):
        if any(hidden in own.shape for own in module.parameters(recurse=False)):
            return []
    outer: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name.startswith((language_model, *outer)) or not _PROJECTOR.search(name):
            continue
        outer += (f"{name}.",)
        parts = {n: m for n, m in module.named_modules(prefix=name) if m._parameters}
        last = next(reversed(parts), "")
        others = [part for part in parts.values() if not isinstance(part, nn.Linear)]
        has_norm = any(own.shape == (hidden,) for part in others for own in part.parameters(False))
        if has_norm or last not in layout.layers or layout.layers[last].shape[0] != hidden:
            return []
        found.append(last)
    return found
