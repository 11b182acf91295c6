"""The real Ollama, which `make test-peers` installs in .tools/ollama, on a port and in a folder of its own."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / ".tools/ollama/bin/ollama"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def post(address, path, **request):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}", json.dumps(request).encode(), timeout=300) as answer:
        return json.load(answer)


class Ollama:
    def __init__(self, home):
        self.address = free_address()
        own = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home),
            "OLLAMA_HOST": self.address,
            "OLLAMA_NO_CLOUD": "1",
        }
        self.variables = os.environ | own

    def run(self, *arguments):
        return subprocess.run(
            [PROGRAM, *map(str, arguments)], env=self.variables, capture_output=True, text=True
        )

    def create(self, modelfile):
        done = self.run("create", "model", "-f", modelfile)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, messages, **request):
        return post(self.address, "/api/chat", model="model", messages=messages, stream=False, **request)

    def prompt(self, messages, **request):
        return self.chat(messages, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


@contextmanager
def serving(home):
    ollama = Ollama(home)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([PROGRAM, "serve"], env=ollama.variables, **quiet) as server:
        try:
            while ollama.run("list").returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()
