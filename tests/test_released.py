"""What a release made public keeps working, and what it stored keeps opening."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from outputs import Recorder, edit_json, tensors
from readers import ROOT
from surface import breaks, commands, hook_specs, positions, public_modules, reorderings, surface

import bitlathe
from bitlathe._checkpoint.workspace import begun_by_another_release
from bitlathe._cli.habits import translate_flags
from bitlathe._plugins.discovery import Catalog
from bitlathe._recipe.merging import make_request, resuming

RELEASES = sorted((ROOT / "tests/released").iterdir())
SURFACE = dict(re.findall(r"^\| `([^`]+)` \| (.*) \|$", (ROOT / "docs/api.md").read_text(), re.M))


def listed(key):
    return set(re.findall("`([^`]+)`", SURFACE[key]))


def test_the_public_modules_and_names_are_the_documented_ones():
    found = {module.__name__: set(module.__all__) for module in public_modules()}
    assert found == {key: listed(key) for key in SURFACE if re.fullmatch(r"bitlathe[\w.]*", key)}


def test_the_hooks_and_their_arguments_are_the_documented_ones():
    rows = re.findall(r"^\| `(\w+)\((.*?)\)`", (ROOT / "docs/plugins.md").read_text(), re.M)
    assert dict(rows) == {
        name: ", ".join(spec.__code__.co_varnames[: spec.__code__.co_argcount])
        for name, spec in hook_specs().items()
    }


def test_the_flags_are_the_documented_ones():
    for name, command in list(commands())[1:]:
        flags = {p.opts[0] for p in command.params if p.opts[0][0] == "-" and not p.hidden}
        borrowed = [
            key
            for key in ("options of packers and listeners", "options of a run")
            if key in SURFACE[f"{name} ..."]
        ]
        assert flags == listed(f"{name} ...").union(*map(listed, borrowed)) - set(borrowed), name


def test_the_api_page_is_the_docstrings_and_its_examples_run(llama, tmp_path, monkeypatch):
    page = (ROOT / "docs/api.md").read_text()
    assert page == runpy.run_path(str(ROOT / "scripts/write_api_page.py"))["page"]()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    monkeypatch.chdir(tmp_path)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M", str(llama)), {"bitlathe": bitlathe})
    assert (tmp_path / "out-gptq/config.json").exists()


def test_every_command_in_the_docs_parses():
    texts = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    lines = re.findall(
        r"^(?:.* -m |\S*/)?bitlathe (.*)",
        "\n".join(re.findall(r"```sh\n(.*?)```", "".join(texts), re.S)),
        re.M,
    )
    assert len(lines) > 15
    known = dict(commands())
    for line in lines:
        words = ["bitlathe", *translate_flags(shlex.split(line, comments=True))]
        depth = max(n for n in (1, 2, 3) if " ".join(words[:n]) in known)
        examples = {"--passes"}  # of a plugin that is not installed here
        if not examples & set(words):
            known[" ".join(words[:depth])].make_context("bitlathe", words[depth:])


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
                ]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def read_listing(name):
    rows = (line.split(":") for line in Path(name).read_text().splitlines())
    return {name: words.split() for name, words in rows}


def test_the_released_surface_is_whole(stored):
    assert list(breaks(read_listing("surface.txt"), surface())) == []
    assert list(reorderings(read_listing("positions.txt"), positions())) == []


@pytest.mark.parametrize(
    "changed",
    [lambda output, model: None, lambda model, *, output: None, lambda model, new, output: None],
)
def test_reordered_arguments_are_noticed(changed, stored, monkeypatch):
    changed.__module__ = "bitlathe._api"
    monkeypatch.setattr(bitlathe, "quantize", changed)
    (found,) = reorderings(read_listing("positions.txt"), positions())
    assert found.startswith("bitlathe.quantize took (model, output)")


def test_a_break_of_the_surface_is_noticed():
    released = {"f": ["a!", "b"], "g": [], "h": ["a!"], "hook k": ["a!"]}
    current = {"f": ["a!", "c!"], "h": ["a", "b"], "hook k": ["a!", "b!"]}
    assert list(breaks(released, current)) == ["f has lost b", "f now needs c", "g is gone"]


def test_a_released_checkpoint_recipe_and_report(stored):
    assert bitlathe.verify("finished").problems == []
    ids = torch.tensor([json.loads(Path("rows.jsonl").read_text().splitlines()[0])])
    logits = bitlathe.load("finished", device="cpu")(ids).logits[0, -1]
    assert logits.tolist() == pytest.approx(json.loads(Path("logits.json").read_text()), abs=1e-4)

    again = bitlathe.quantize(
        "source", "again", recipe="finished", report_samples=0, device="cpu", quiet=True
    )
    old, new = (
        json.loads((f / "report.json").read_text()) for f in (Path("finished"), again.output)
    )
    assert old.keys() <= new.keys() and is_within(old["recipe"], new["recipe"])
    assert is_within(*([layer["scheme"] for layer in report["layers"]] for report in (old, new)))


def is_within(old, new):
    """Whether `new` is `old` with only keys added."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_a_released_unfinished_run_resumes(stored):
    name, heard = "model.layers.0.mlp.down_proj.qweight", Recorder()
    written = tensors(Path("unfinished/.bitlathe-work/checkpoint"))[name].clone()
    options = {"dataset": "rows.jsonl", "nsamples": 4, "seqlen": 32, "report_samples": 0}
    result = bitlathe.quantize(
        "source", "unfinished", listeners=[heard], device="cpu", quiet=True, **options
    )
    assert heard.resumed == [True, False]
    assert torch.equal(tensors(result.output)[name], written)


def test_a_released_unfinished_run_resumes_if_its_data_now_reads_differently(stored):
    state = Path("unfinished/.bitlathe-work/state.json")
    edit_json(state, lambda own: own["provenance"].update(data_digest="sha256:as it was read"))
    options = {"dataset": "rows.jsonl", "nsamples": 4, "seqlen": 32, "report_samples": 0}
    heard = Recorder()
    bitlathe.quantize(
        "source", "unfinished", listeners=[heard], device="cpu", quiet=True, **options
    )
    assert heard.resumed == [True, False]
    assert any("differ in the calibration data" in notice for notice in heard.notices)


@pytest.mark.parametrize("algorithm", ["autoround", "lathe"])
def test_a_released_unfinished_run_keeps_its_defaults_for_its_own_command(algorithm):
    begun = begun_by_another_release(ROOT / "tests/released/0.1.0/unfinished")
    if algorithm == "autoround":
        options = make_request({"algo": algorithm, "effort": "best"}, Catalog()).recipe.options
        begun = begun.model_copy(update={"algorithm": algorithm, "options": options})

    def chosen(**keywords):
        keywords |= {"effort": "best", "dataset": "rows.jsonl"}
        recipe = resuming(make_request(keywords, Catalog()), keywords, begun).recipe
        return recipe.algorithm, recipe.options.get("two_sided"), len(recipe.steps), recipe.blend

    assert chosen() == (algorithm, None, 0, None)
    assert chosen(bits=2) == ("lathe", True, 1, 0.25)


def test_a_released_gguf_file_and_unfinished_run(tmp_path, monkeypatch):
    """Its embeddings were no planned layer, so the working files are laid out anew."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/0.1.0/gguf", tmp_path / "stored"))
    heard, options = Recorder(), {"format": "gguf", "algo": "rtn", "device": "cpu", "quiet": True}
    bitlathe.quantize("source", "unfinished", listeners=[heard], **options)
    assert heard.resumed == [True, False, False]
    folders = "finished", "finished/model.gguf", "unfinished"
    first, *others = (bitlathe.load(name, device="cpu").state_dict() for name in folders)
    assert all(first[name].equal(other[name]) for other in others for name in first)
