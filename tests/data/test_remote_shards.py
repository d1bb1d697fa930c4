import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support import assert_same_weights, fit_arguments, hubert

from hubert_lightning.corpus import storage
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.units import UnitData
from hubert_lightning.errors import UserError


@pytest.fixture
def server(tones, monkeypatch):
    """Serves byte ranges, and hangs up halfway through every `drop_every`th read of a shard."""
    root = Path(tones["train"]).parent

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.do_GET(with_body=False)

        def do_GET(self, with_body=True):
            if running.outages:
                running.outages -= 1
                return self.send_error(503)
            if not (path := root / self.path.lstrip("/")).is_file():
                return self.send_error(404)
            data, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            data = data[int(span[1]) : int(span[2]) + 1] if span else data
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if with_body and path.suffix == ".tar":
                running.reads += 1
                if running.reads % running.drop_every == 0:
                    data, running.drops = data[: len(data) // 2], running.drops + 1
            self.wfile.write(data * with_body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(storage, "FIRST_PAUSE_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.reads, running.drops, running.drop_every = 0, 0, 3
        running.outages = 0
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def test_dropped_connections_change_no_batch(server, tones):
    settings = {"pack_seconds": 4, "min_seconds": 0}
    local = UnitData(train=tones["train"], train_labels=tones["train_labels"], **settings).training_packs()
    remote = UnitData(train=f"{server.url}/corpus", train_labels=f"{server.url}/labels", **settings).training_packs()
    for here, there in zip(map(local, range(12)), map(remote, range(12)), strict=True):
        assert here.ids == there.ids
        assert torch.equal(here.pack.audio, there.pack.audio) and torch.equal(here.targets, there.targets)
    assert server.drops > 5


def test_training_streams_through_loader_workers(server, tones, tmp_path):
    hubert(*fit_arguments({name: tones[name] for name in ("train", "train_labels")}, tmp_path / "local"))
    hubert(
        *fit_arguments({"train": f"{server.url}/corpus", "train_labels": f"{server.url}/labels"}, tmp_path / "remote")
    )
    assert_same_weights(tmp_path / "local" / "model.ckpt", tmp_path / "remote" / "model.ckpt")


def test_a_busy_server_is_not_taken_for_a_missing_shard(server):
    corpus, server.outages = Corpus(f"{server.url}/corpus"), 4
    corpus.check()
    assert server.outages == 0


def test_retries_are_bounded(server):
    server.drop_every = 1
    with pytest.raises(UserError, match=r"shard-000000.tar after 6 attempts"):
        list(Corpus(f"{server.url}/corpus").read(range(2)))
    assert server.reads == 6
    with pytest.raises(UserError, match="holds no finished corpus"):
        Corpus(f"{server.url}/absent")


def test_a_location_never_reaches_a_shell(tmp_path):
    with pytest.raises(UserError):
        Corpus(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
