import itertools
import shutil
from functools import partial

import pytest
import strangers
import tiny
import torch
import transformers
from hypothesis import settings
from readers import ROOT, Readers

import bitlathe

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Runs note their sources' paths in the user's cache, which tests leave alone."""
    folder = str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.file_download.constants.HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder, raising=False)
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(family, **config) is the folder of a tiny model. Tests must not change it."""
    folders = {}

    def folder(family="llama", **changes):
        key = repr((family, changes))
        if key not in folders:
            folders[key] = tiny.save(tiny.build(family, **changes), tmp_path_factory.mktemp(family))
        return folders[key]

    return folder


@pytest.fixture
def llama(saved):
    return saved()


@pytest.fixture
def served_llama(saved):
    return saved(**tiny.SERVED)


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture
def run(tmp_path):
    """Quantize on the CPU into a new folder, by rtn unless told otherwise, on a few tokens."""
    numbers = itertools.count()

    def quantize(model, output=None, **options):
        if "recipe" not in options:
            options.setdefault("algo", "rtn")
        if options.get("algo") not in ("rtn", "hqq", None):
            options = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48, **options}
        if options.get("dataset") is not None and "recipe" not in options:
            options.setdefault("blend", 0)
        if "report" not in options.get("disable", ()):
            options.setdefault("report_samples", 0)
        output = output or tmp_path / f"out-{next(numbers)}"
        return bitlathe.quantize(model, output, **{"quiet": True, "device": "cpu", **options})

    return quantize


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install(kind, name, code) adds a stranger's plugin, found through a real entry point."""
    yield partial(strangers.install, tmp_path / "site", monkeypatch)
    strangers.forget()


@pytest.fixture(scope="session")
def outside_path(tmp_path_factory):
    projects = [*ROOT.glob("examples/*"), *ROOT.glob("tests/plugins/*")]
    return strangers.install_projects(tmp_path_factory.mktemp("site"), projects)


@pytest.fixture
def outsiders(outside_path, monkeypatch):
    """Installs the examples, and the tests' own plugins."""
    for path in outside_path:
        monkeypatch.syspath_prepend(path)


@pytest.fixture(scope="session")
def readers(tmp_path_factory):
    readers = Readers(tmp_path_factory.mktemp("readers"))
    yield readers
    readers.close()
