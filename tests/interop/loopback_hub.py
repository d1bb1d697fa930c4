"""A stand-in for the Hugging Face Hub, which serves one folder under any name."""

import hashlib
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest

NAME = "someone/tiny"


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `files`. Its `faults` give a file a status and an error code, or cut its body short."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        data, fault = self.server.files.get(name), self.server.faults.get(name)
        self.server.asked.append(name)
        status, code = fault if isinstance(fault, tuple) else (404, "EntryNotFound") if data is None else (200, "")
        body = data if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest(), "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and fault != "cut":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, pytest.MonkeyPatch.context() as monkeypatch:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.faults, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        download = huggingface_hub.hf_hub_download  # which read HF_ENDPOINT when it was imported
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k, endpoint=server.url, token=False)
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with mock.patch("time.sleep"):  # between the hub's retries
            yield server
        server.shutdown()
