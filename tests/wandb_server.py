"""A stand-in for wandb's server, on loopback."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import wandb

KEY = "0" * 40
PROJECT = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.requests.append(body)
        if not self.server.is_up:
            return self.send_error(503)
        message = json.loads(body) if body.startswith(b"{") else {}
        if self.path.endswith("/file_stream"):
            self.server.streams.append((self.path.split("/")[-2], message))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.answer(message.get("query", ""), message.get("variables"))}).encode())

    do_GET = do_PUT = do_POST

    def answer(self, query, variables):
        if "agentHeartbeat" in query:  # an idle agent is given the next trial
            is_due = self.server.trials and not json.loads(variables["runState"])
            return {"agentHeartbeat": {"commands": json.dumps([self.server.trials.pop(0)] if is_due else [])}}
        if "sweep(" in query:
            return {"project": {"sweep": {"config": self.server.sweep, "runs": {"edges": []}}}}
        if "upsertBucket" in query:
            self.server.runs.append(variables)
        run = {"id": "1", "name": (variables or {}).get("name") or "run", "project": PROJECT}
        return {
            "viewer": {"id": "1", "entity": "team"},
            "upsertBucket": {"bucket": run},
            "createRunFiles": {"files": []},
            "createAgent": {"agent": {"id": "1"}},
        }

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    """Answers with 503 unless `is_up`. wandb's own settings are left to choose the mode."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_up, server.url = False, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.runs, server.streams, server.trials = [], [], [], []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        server.shutdown()


def without_login(monkeypatch, folder):
    for name in ("NETRC", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.chdir(folder)
    wandb.teardown()


def received(server, run):
    """The rows that a run has logged."""
    chunks = (message.get("files", {}).get("wandb-history.jsonl") for name, message in server.streams if name == run)
    return [json.loads(line) for chunk in chunks if chunk for line in chunk["content"]]


def endings(server, run):
    """In order, each exit code that the server has been told of, and `preempting` where it was told that."""
    found = []
    for message in (message for name, message in server.streams if name == run):
        found += ["preempting"] * bool(message.get("preempting"))
        found += [message.get("exitcode", 0)] * bool(message.get("complete"))
    return found
