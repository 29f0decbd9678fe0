"""llama.cpp's server, in a child process that ends when its parent does, however the parent ends.

Loading a model holds the interpreter lock for as long as it takes. In a worker's own process, that would
stall every run and could cost their leases; a fault in native code would take the worker with it.
"""

import atexit
import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from typing import Any


class Server:
    """Starts the child, and blocks until it listens. `address` is empty if the model did not load."""

    def __init__(self, **options: Any) -> None:
        self.key = secrets.token_hex()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            # Ctrl-C is for the parent, which may want to finish a reply or to carry on.
            start_new_session=True,
        )
        atexit.register(self.stop)
        assert self._process.stdin and self._process.stdout
        # The key goes by pipe because other users can read a command line.
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps({**options, "key": self.key}).encode() + b"\n")
        lines = (line.decode(errors="replace").strip() for line in self._process.stdout)
        self.address = next((line for line in lines if line.startswith("http://")), "")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with self._process:
            self._process.kill()


def _serve(path: str, key: str, template: str, context_window: int, threads: int) -> None:
    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path, params.chat_template, params.n_ctx = path, template, context_window
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.ui = params.endpoint_slots = False
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.n_parallel = 1  # more would split the context window
    params.cache_ram_mib = 256  # the default lets old prompts fill 8 GB
    params.verbosity = 0
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe any more
    sys.stdin.read()
    os._exit(0)  # an orderly shutdown would first finish a reply that nobody waits for


if __name__ == "__main__":
    _serve(**json.loads(sys.stdin.readline()))
