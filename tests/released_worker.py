"""Runs a release's own plugins on today's core. It needs a process to itself, in which they
take the place of today's plugins of the same names."""

import json
import sys
import tomllib
import traceback
from pathlib import Path


def install(plugins, site):
    """Put each plugin in front of its bundled namesake, with its entry point."""
    found = []
    for folder in sorted(plugins.iterdir()):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        ((group, entries),) = project["entry-points"].items()
        ((name, target),) = entries.items()
        info = site / f"bitlathe_{name}-{project['version']}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        sys.path.insert(0, str(folder / "src"))
        found.append((group.removeprefix("bitlathe.").removesuffix("s"), name))
    sys.path.insert(0, str(site))
    return found


def run_together(model, output):
    """One run with a released plugin of every kind."""
    import bitlathe

    options = {"algo": "lathe", "format": "compressed_tensors", "target_bits": 5}
    options |= {"nsamples": 4, "seqlen": 64, "device": "cpu", "quiet": True}
    result = bitlathe.quantize(model, output, **options)
    assert result.tokens_per_expert
    report = json.loads((result.output / "report.json").read_text())
    assert 0 < report["quality"]["kl_divergence"] < 0.1


def note_in_the_plan(model):
    """The gguf packer of 0.1.0 appends to `plan.notes`."""
    import bitlathe

    notes = bitlathe.plan(model, format="gguf", algo="rtn").notes
    assert any("embeddings" in note for note in notes), notes


def main(plugins, scratch, dense, mixture):
    installed = install(plugins, scratch / "site")
    from bitlathe.testing import checks

    trials = {
        f"{name}: {title}": check
        for kind, name in installed
        for title, check in checks(name, kind).items()
    }
    trials["all kinds together"] = lambda: run_together(mixture, scratch / "together")
    trials["a note in the plan"] = lambda: note_in_the_plan(dense)
    failures = {}
    for title, trial in trials.items():
        try:
            trial()
        except Exception:
            failures[title] = traceback.format_exc()
    origins = [sys.modules[f"bitlathe_{name}"].__file__ for _, name in installed]
    (scratch / "outcome.json").write_text(json.dumps({"failures": failures, "origins": origins}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
