import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import tiny
import torch
import yaml
from outputs import Recorder, tensors

import bitlathe
from bitlathe.contracts import Runtime
from bitlathe.errors import OutputError
from bitlathe_report._card import model_card

HOSTILE = "<img src=x onerror=alert(1)>`[a](b) {{ 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.hints, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.hints += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def test_the_figures_are_the_checkpoints_own(saved, run, tmp_path):
    source, options = (
        saved("qwen3_moe"),
        {"algo": "gptq", "report_samples": 1, "layer": "self_attn:bits=8"},
    )
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "out", listeners=[Recorder(1)], **options)
    output = run(source, tmp_path / "out", **options).output
    report, page = json.loads((output / "report.json").read_text()), Page(output / "report.html")
    assert report["bitlathe_report"] == 1
    quality = bitlathe.evaluate(output, nsamples=1, device="cpu")
    assert report["quality"]["kl_divergence"] == quality.kl_divergence
    assert f"{quality.kl_divergence:.4f}" in page.text
    assert f"{quality.kl_divergence:.4f}" in (output / "README.md").read_text()

    name = "model.layers.0.self_attn.q_proj"
    before = tensors(source)[f"{name}.weight"]
    error = (
        torch.dist(bitlathe.load(output, device="cpu").get_submodule(name).weight, before)
        / before.norm()
    )
    (layer,) = (layer for layer in report["layers"] if layer["name"] == name)
    assert layer["weight_error"] == pytest.approx(float(error), rel=1e-4)
    assert f"Block 0, self_attn.q_proj: {error:.2%}" in page.hints
    assert "Block 1, self_attn.q_proj: 8 bit symmetric, groups of 64" in page.hints
    assert sum(report["tokens_per_expert"].values()) == 2 * 2 * 8 * 48
    assert sum(hint.endswith(" tokens") for hint in page.hints) == 8
    assert {"quantize", "pack and write", "verify", "evaluate"} <= report["seconds"].keys()


def test_users_text_stays_text_and_the_licence_is_kept(run, tmp_path):
    source = tiny.save(tiny.build(), tmp_path / HOSTILE)
    card = (
        "---\r\nlicense: other\r\nlicense_name: 'a: b'\r\nmodel-index: [1]\r\n---\r\n# Theirs\r\n"
    )
    (source / "README.md").write_bytes(card.encode())
    output = run(source).output
    page, ours = Page(output / "report.html"), (output / "README.md").read_text()
    assert HOSTILE in page.text and not page.tags & {"img", "script", "link"}
    assert f"`` {HOSTILE} ``" in ours and str(tmp_path) not in ours
    header = yaml.safe_load(ours.split("---")[1])
    assert header == {
        "license": "other",
        "license_name": "a: b",
        "library_name": "transformers",
        "tags": ["bitlathe", "auto_round"],
    }

    again = bitlathe.convert(output, tmp_path / "again", format="auto_gptq", quiet=True).output
    assert "`auto_gptq` format" in (again / "README.md").read_text()
    assert (again / "README.source.md").read_bytes() == card.encode()


def test_a_failure_to_score_costs_no_checkpoint(llama, run, monkeypatch):
    def refuse(*_):
        raise OutputError("There is no room for the source's logits.")

    monkeypatch.setattr("bitlathe._jobs.comparing._require_room", refuse)
    with pytest.warns(match="no held-out quality.*no room"):
        output = run(llama, report_samples=1).output
    assert "scoring failed" in (output / "README.md").read_text()


def test_the_card_tells_of_every_runtime(llama, run):
    result = run(llama, format="gguf")
    assert "`ollama run hf.co/MODEL`" in (result.output / "README.md").read_text()

    runtimes = [
        Runtime("llama.cpp", None, "llama-cli", ("its context is cut", HOSTILE)),
        Runtime("Ollama", "it would load other experts", "ollama create"),
    ]
    result = replace(result, plan=replace(result.plan, runtimes=runtimes))
    report = json.loads((result.output / "report.json").read_text())
    serving, avoiding = model_card(report, result, None).split("## Do not use")
    assert "Note: `its context is cut`" in serving and f"`` {HOSTILE} ``" in serving
    assert "Ollama: `it would load other experts`" in avoiding and "ollama" not in serving


def test_replacing_an_output_leaves_no_stale_report(llama, run):
    output = run(llama).output
    run(llama, output, overwrite=True, disable=["report"])
    assert not list(output.glob("re*"))
