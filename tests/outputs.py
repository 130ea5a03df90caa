"""Looking at output folders, and listening to runs."""

import json

import tiny
from safetensors.torch import load_file, save_file

import bitlathe
from bitlathe.hooks import hookimpl


def tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def packed_layers(folder):
    ends = (".qweight", ".weight_packed")
    return {name.rpartition(".")[0] for name in tensors(folder) if name.endswith(ends)}


def files(folder):
    """Each file's bytes. Reports hold times, so only their presence is compared."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.stem == "report" or p.read_bytes() for p in paths}


def edit_tensors(folder, change):
    stored = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    change(stored)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def divergence(result):
    """KL from the source, on tokens that calibration did not see."""
    rows = tiny.token_rows(8, 48, seed=5)
    return bitlathe.evaluate(result.output, dataset=rows, seqlen=48, device="cpu").kl_divergence


class Recorder:
    """Collects what a run reports, and raises `error` once `stop_after` blocks are done."""

    def __init__(self, stop_after=None, error=KeyboardInterrupt):
        self.notices, self.resumed, self._stop_after, self._error = [], [], stop_after, error

    @hookimpl
    def bitlathe_notice(self, message):
        self.notices.append(message)

    @hookimpl
    def bitlathe_block_finished(self, finished, resumed):
        self.resumed.append(resumed)
        if finished == self._stop_after:
            raise self._error
