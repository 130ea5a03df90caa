"""Runs a release's own plugins on today's core. It needs a process to itself, in which they
take the place of today's plugins of the same names."""

import json
import sys
import traceback
from pathlib import Path

import strangers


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
    folders = sorted(plugins.iterdir())
    sys.path[:0] = strangers.install_projects(scratch / "site", folders)
    names = [folder.name for folder in folders]
    from bitlathe.testing import checks

    trials = {
        f"{name}: {title}": check
        for name in names
        for title, check in checks(name).items()
        if not title.startswith("its manifest")  # which says nothing of the core
    }
    trials["all kinds together"] = lambda: run_together(mixture, scratch / "together")
    if plugins.parent.name == "0.1.0":
        trials["a note in the plan"] = lambda: note_in_the_plan(dense)
    failures = {}
    for title, trial in trials.items():
        try:
            trial()
        except Exception:
            failures[title] = traceback.format_exc()
    origins = [sys.modules[f"bitlathe_{name}"].__file__ for name in names]
    (scratch / "outcome.json").write_text(json.dumps({"failures": failures, "origins": origins}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
