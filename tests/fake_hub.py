"""A stand-in for the Hugging Face Hub on the loopback address, which the real client talks to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.cards, self.gated, self.downloads = {}, {}, set(), []
        self.busy = 0  # how many of the next requests get a 503
        self.mirror = False  # a mirror does not say why it answers 404

    def add(self, repository, folder, revision="main"):
        """Publish the files in `folder`, and return their commit."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _sha(f"{repository}@{revision} {len(self.revisions.get(repository, ()))}".encode())
        self.revisions.setdefault(repository, {}).update(
            dict.fromkeys((revision, commit), (commit, files))
        )
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.busy:
            hub.busy -= 1
            return self._answer(503)
        if api := _API.fullmatch(path):
            repository, revision = api[1], unquote(api[3] or "main")
        elif file := _FILE.fullmatch(path):
            repository, revision, name = file[1], unquote(file[2]), unquote(file[3])
        else:
            return self._answer(404)
        if repository not in hub.revisions:
            return self._answer(401, error="RepoNotFound")
        if revision not in hub.revisions[repository]:
            return self._answer(404, error="RevisionNotFound")
        commit, files = hub.revisions[repository][revision]
        if api and api[2] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _sha(data)}
                for name, data in files.items()
            ]
            return self._answer(200, json.dumps(tree).encode())
        if api:
            info = {"id": repository, "sha": commit, "cardData": hub.cards.get(repository)}
            info["siblings"] = [{"rfilename": name} for name in files]
            return self._answer(200, json.dumps(info).encode())
        if repository in hub.gated:
            return self._answer(401, error="GatedRepo")
        if name not in files and hub.mirror:
            return self._answer(404)
        if name not in files:
            return self._answer(404, commit=commit, error="EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(name)
        return self._answer(200, files[name], commit)

    do_HEAD = do_GET

    def _answer(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{_sha(body)}"'}
        for key, value in (headers | {"X-Repo-Commit": commit, "X-Error-Code": error}).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _sha(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """Point the Hub's client at an empty stand-in, with an empty cache and no token."""
    from huggingface_hub import constants, hf_api

    with FakeHub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
