"""A Hub on this machine, which speaks as much of the real one's protocol as its client needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.requests, self.failing = {}, [], ()

    def push(self, name, folder, revision="main"):
        """Make a commit of a folder's files, and return its hash."""
        files = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[name, revision] = self.commits[name, commit] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        route = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?",
            path,
        )
        if not route or path.endswith(hub.failing):
            return self.answer(400)
        name, kind, revision, file = (unquote(part or "") for part in route.groups())
        if (name, revision or "main") not in hub.commits:
            return self.answer(
                404, X_Error_Code="RevisionNotFound" if (name, "main") in hub.commits else "RepoNotFound"
            )
        commit, files = hub.commits[name, revision or "main"]
        if kind == "resolve" and file not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if kind == "resolve":
            return self.answer(
                200, files[file], ETag=hashlib.sha1(files[file]).hexdigest(), X_Repo_Commit=commit
            )
        tree = [
            {"type": "file", "path": f, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
            for f, b in files.items()
        ]
        about = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        self.answer(200, json.dumps(tree if kind == "tree" else about).encode())

    do_HEAD = do_GET


@contextmanager
def serving(cache):
    """A running Hub, to which the client is pointed, with an empty cache."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(hf_api.api, "endpoint", address)
        settings = {
            "ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }  # fmt: skip
        for key, value in settings.items():
            patch.setattr(constants, key, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
