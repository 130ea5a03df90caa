"""Hub models, against a mock of the Hub's API on the loopback interface."""

import hashlib
import json
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import httpx2
import huggingface_hub
import pytest
import tenacity
from huggingface_hub import constants
from outputs import files

import bitlathe
from bitlathe.errors import ModelError

REPO, COMMIT = "someone/some-model", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, contents = urlparse(self.path).path, self.server.contents
        kind = "header" if self.headers.get("Range") else "tree" if "/tree/" in path else "other"
        failures = self.server.failures.get(kind) or self.server.failures.get("any")
        if failures:
            status, code = failures.pop()
            if status is None:
                return self.connection.shutdown(socket.SHUT_RDWR)
            return self.reply(status, b"", {"X-Error-Code": code})
        if kind == "tree":
            entries = [
                {"type": "file", "path": n, "size": len(b), "oid": n} for n, b in contents.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": REPO, "sha": COMMIT}).encode())
        body = contents[path.split("/", 5)[5]]
        self.reply(200, body, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.contents = {path.name: path.read_bytes() for path in llama.iterdir()}
        server.contents |= {"LICENSE": b"terms", "pytorch_model.bin.index.json": b"{}"}
        server.failures = {}
        server.snapshot = tmp_path / f"hub/models--someone--some-model/snapshots/{COMMIT}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("bitlathe._model.hub._BACKOFF", tenacity.wait_none())
        hurried = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", hurried)
        yield server
        server.shutdown()


def test_a_hub_model_gives_what_its_folder_gives(hub, llama, run):
    bitlathe.plan(REPO)
    assert not (hub.snapshot / "model.safetensors").exists()
    remote, local = files(run(REPO).output), files(run(llama).output)
    assert remote["model.safetensors"] == local["model.safetensors"]
    assert remote.keys() == {*local, "LICENSE"}


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (403, "GatedRepo", "gated.*hf auth login"),
        (403, "", "token lacks the permission"),
        (404, "RepoNotFound", "check the spelling"),
        (429, "", "rate limit"),
        (500, "", "error 500"),
        (None, "", "cannot be reached"),
    ],
)
def test_a_failure_is_named(status, code, cause, hub):
    hub.failures["any"] = [(status, code)] * 100
    with pytest.raises(ModelError, match=cause):
        bitlathe.plan(REPO)


@pytest.mark.parametrize("status", [429, 503])
def test_a_header_read_is_retried(status, hub):
    hub.failures["header"] = [(status, "")] * 2
    assert bitlathe.plan(REPO).quantized
    assert not hub.failures["header"]


def test_a_slow_header_is_asked_for_again(hub, monkeypatch):
    read, failures = huggingface_hub.parse_safetensors_file_metadata, [httpx2.ReadTimeout("slow")]

    def slow_at_first(*words, **options):
        if failures:
            raise failures.pop()
        return read(*words, **options)

    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", slow_at_first)
    assert bitlathe.plan(REPO).quantized and not failures


def test_a_repositorys_other_code_is_not_copied(hub, run):
    settings = json.loads(hub.contents["tokenizer_config.json"])
    settings["auto_map"] = {"AutoProcessor": "own.Processor"}
    hub.contents["tokenizer_config.json"] = json.dumps(settings).encode()
    hub.contents |= {"own.py": b"from .helper import a", "helper.py": b"", "train.py": b""}
    assert {name for name in files(run(REPO).output) if ".py" in name} == {"own.py", "helper.py"}


def test_a_head_that_differs_from_its_tie_is_found_after_the_download(hub, run):
    config = json.loads(hub.contents["config.json"]) | {"tie_word_embeddings": True}
    hub.contents["config.json"] = json.dumps(config).encode()
    assert not run(REPO, format="gguf").plan.layout.is_tied


def test_a_failed_listing_never_costs_the_tokenizer(hub, run, tmp_path, monkeypatch):
    complete = files(run(REPO).output)
    older = tmp_path / "cache-without-listings"
    shutil.copytree(tmp_path / "hub", older, ignore=shutil.ignore_patterns("trees"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(older))
    hub.failures["tree"] = [(502, "")] * 100
    result = run(REPO)
    assert files(result.output).keys() == complete.keys()
    assert "cached ones serve" in " ".join(result.plan.notes)

    for path in [*older.rglob("tokenizer*"), *older.rglob("chat_template*")]:
        path.unlink()
    with pytest.raises(ModelError, match="cache lacks its tokenizer"):
        run(REPO)


def test_offline_needs_only_what_the_model_needs(hub, run, monkeypatch):
    complete = files(run(REPO).output)
    assert not list(hub.snapshot.glob("*.index.json"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files(run(REPO).output) == complete

    (hub.snapshot / "LICENSE").unlink()
    assert "Left out, as they cannot be read: LICENSE." in run(REPO).plan.notes
    (hub.snapshot / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="not wholly in the cache"):
        run(REPO)
