"""A checkpoint in transformers, for `verify --runtime transformers`."""

import ast
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import IO, Any

from bitlathe.contracts import Answer, Chat, Plan, RunningModel, Runtime
from bitlathe.errors import MissingRuntimeError, ModelError
from bitlathe_serving.loading import INSTALL

__all__ = ["start"]

_WORKER = Path(__file__).with_name("_worker.py")
# In 16 bits, an activation may be rounded to another level than in float32. Each such change
# moves later ones, so the two runs end up with unrelated rounding errors. On SmolLM2-135M they
# differ by 0.12 at 8 bits, by 0.27 in NVFP4 and by 0.51 in MXFP4; with float inputs, by 0.02.
_TOLERANCE_BY_ACTIVATION_BITS = {4: 0.75, 8: 0.25}
# Readers that drop these still have the right weights. The logits show what else they miss.
_NO_WEIGHTS = ("g_idx", "input_scale", "input_zero_point", "input_global_scale")


def start(
    runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
) -> AbstractContextManager[RunningModel] | None:
    """A packer's `bitlathe_start_runtime`. It starts transformers, and no server."""
    if runtime.name != "transformers":
        return None
    call, _, packages = runtime.usage_for("").rpartition(INSTALL)
    if not all(any(distributions(name=package)) for package in packages.split()):
        raise MissingRuntimeError(
            f"transformers needs more to load this format: pip install {packages}"
        )
    loading = _read_call(call)
    loading["folder"] = str(folder)
    loading["options"]["trust_remote_code"] = trust_remote_code
    return _running(loading, plan, runtime.refusal)


def _read_call(source: str) -> dict[str, Any]:
    """The class and the options of a usage line, which is parsed and never run as code."""
    call: Any = ast.parse(source, mode="eval").body
    options = {keyword.arg: keyword.value for keyword in call.keywords}
    config = options.pop("quantization_config", None)
    return {
        "auto_class": call.func.value.id,
        "options": {name: ast.literal_eval(value) for name, value in options.items()},
        "config_class": config and config.func.id,
    }


@contextmanager
def _running(loading: dict[str, Any], plan: Plan, refusal: str | None) -> Iterator[RunningModel]:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # -P keeps the script's neighbours from hiding other modules.
        words = [sys.executable, "-P", str(_WORKER)]
        pipe = subprocess.PIPE
        process = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=log, text=True)
        try:
            model = InTransformers(process, log, _logit_tolerance(plan))
            try:
                _require_whole(model.ask("load", **loading), plan)
            except ModelError as error:
                is_new = refusal and refusal not in str(error)
                raise ModelError(f"{refusal} ({error})" if is_new else str(error)) from None
            yield model
        finally:
            process.kill()
            process.communicate()


def _require_whole(report: dict[str, list[str]], plan: Plan) -> None:
    """transformers only warns of these."""
    if missing := report["missing_keys"]:
        raise ModelError(f"it leaves {_some(missing)} random")
    layers = {name for layer in plan.layers for name in layer.spec.spellings}
    # Tensors of no layer, such as a draft model's, are ignored in the source too.
    ignored = [
        key
        for key in report["unexpected_keys"]
        if key.rpartition(".")[0] in layers and not key.endswith(_NO_WEIGHTS)
    ]
    if ignored:
        raise ModelError(f"it ignores {_some(ignored)}")


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _logit_tolerance(plan: Plan) -> float:
    rounded = filter(None, [plan.recipe.kv_cache, *(scheme.inputs for scheme in plan.schemes)])
    tolerances = (_TOLERANCE_BY_ACTIVATION_BITS[8 if own.bits == 8 else 4] for own in rounded)
    return max(tolerances, default=RunningModel.logit_tolerance)


class InTransformers(RunningModel):
    def __init__(self, process: subprocess.Popen[str], log: IO[str], tolerance: float) -> None:
        self._process, self._log = process, log
        self.logit_tolerance = tolerance

    def tokenize(self, text: str) -> list[int]:
        return self.ask("tokenize", text=text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.ask("decode", tokens=list(tokens))

    def prompt(self, chat: Chat) -> list[int]:
        thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        return self.ask("prompt", messages=chat.messages, tools=chat.tools or None, **thinking)

    def predict(self, text: str) -> dict[int, float]:
        return dict(enumerate(self.ask("predict", text=text)))

    def stops_at(self, token: int) -> bool:
        return self.ask("stops_at", token=token)

    def answer(self, chat: Chat, max_tokens: int) -> Answer:
        return Answer(*self.ask("answer", prompt=self.prompt(chat), max_tokens=max_tokens))

    def ask(self, method: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # then no reply comes
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self._log.seek(0)
            last_words = " ".join(self._log.read()[-300:].split())
            raise ModelError(f"its process ended with the status {status}: {last_words}")
        reply = json.loads(line)
        if "error" in reply:
            raise ModelError(" ".join(reply["error"].split()))
        return reply["result"]
