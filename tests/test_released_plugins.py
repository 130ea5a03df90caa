"""Each release's plugins, kept unchanged, work on today's core."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from readers import ROOT

RELEASES = sorted((ROOT / "tests/released").iterdir())


def _marked(release):
    """The oldest plugins are the likeliest to break, so only they are in the short suite."""
    marks = [] if release == RELEASES[0] else [pytest.mark.long]
    return pytest.param(release, marks=marks, id=release.name)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_kept_plugins_are_unchanged(release):
    for line in (release / "plugins.sha256").read_text().splitlines():
        digest, name = line.split()
        assert hashlib.sha256((release / "plugins" / name).read_bytes()).hexdigest() == digest, name


@pytest.mark.parametrize("release", [*map(_marked, RELEASES)])
def test_released_plugins_conform_and_work_together(release, saved, tmp_path):
    worker = ROOT / "tests/released_worker.py"
    models = saved(), saved("qwen3_moe")
    subprocess.run([sys.executable, worker, release / "plugins", tmp_path, *models], check=True)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert not outcome["failures"], "\n".join(map("\n".join, outcome["failures"].items()))
    assert all(Path(origin).is_relative_to(release) for origin in outcome["origins"])
