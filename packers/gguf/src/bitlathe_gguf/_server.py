"""A runtime's HTTP server on this machine, for as long as a check needs it."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from bitlathe.errors import MissingRuntimeError, ModelError

HOST = "127.0.0.1"
# A large model on a slow disk takes minutes to load.
_TIMEOUT_SECONDS = 900


def find_program(name: str, how_to_install: str) -> str:
    if path := shutil.which(name):
        return path
    raise MissingRuntimeError(f"{name} is not on PATH: {how_to_install}.")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Server:
    port: int

    def ask(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        """The JSON reply to a POST of `body`, or without one to a GET."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{HOST}:{self.port}{route}", data, headers)
        # The user's proxy cannot reach this machine's own port.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=_TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            reason = error.read().decode(errors="replace")
            raise ModelError(f"it answers with error {error.code}: {reason}") from error
        except OSError as error:
            raise ModelError(f"it does not answer: {error}") from error


@contextmanager
def serving(
    command: Sequence[str], port: int, ready_route: str, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run `command`, which listens on `port`, and wait until it answers `ready_route`."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
        )
        try:
            server = Server(port)
            if not _becomes_ready(server, ready_route, process):
                log.seek(0)
                last_lines = " ".join(log.read().splitlines()[-6:])
                raise ModelError(f"it does not start: {last_lines}")
            yield server
        finally:
            process.terminate()
            process.wait()


def _becomes_ready(server: Server, route: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ModelError):
            server.ask(route)
            return True
        time.sleep(0.05)
    return False
