"""A Hub on loopback that is down, refuses or breaks off."""

import hashlib
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
from support import hubert_process
from test_transformers_exchange import LARGE, save_ours

from hubert_lightning.errors import UserError
from hubert_lightning.interop.export import export
from hubert_lightning.interop.loading import load_encoder, load_recognizer
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.system.files import read_json, write_json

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its model has the LayerNorms from which standardised audio would be guessed, and wrongly."""
    save_ours(tmp_path / "model.ckpt", Vocabulary(["", " ", "a"]), **LARGE | {"standardize_audio": False})
    export(str(tmp_path / "model.ckpt"), tmp_path / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
        server.faults, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        download = huggingface_hub.hf_hub_download  # which read HF_ENDPOINT when it was imported
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k, endpoint=server.url, token=False)
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with mock.patch("time.sleep"):  # between the hub's retries
            yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("config.json", (403, ""), "the server answered 403"),
        ("config.json", (403, "GatedRepo"), "it is gated"),
        ("config.json", (404, "RepoNotFound"), "there is no such model"),
        ("preprocessor_config.json", (403, ""), "the server answered 403"),
        ("preprocessor_config.json", (503, ""), "the server answered 503"),
        ("preprocessor_config.json", "cut", "Check the network"),
        ("tokenizer_config.json", (500, ""), "the server answered 500"),
        ("vocab.json", (429, ""), "the server answered 429"),
        ("model.safetensors", (403, ""), "the server answered 403"),
    ],
)
def test_a_failed_request_is_never_taken_for_a_missing_file(hub, name, fault, cause):
    hub.faults[name] = fault
    with pytest.raises(UserError, match=f"^{name} of {NAME} could not be fetched from Hugging Face: .*{cause}"):
        load_recognizer(NAME)
    hub.faults.clear()
    assert not load_recognizer(NAME).encoder.config.standardize_audio
    hub.asked.clear()
    assert not load_recognizer(NAME).encoder.config.standardize_audio and not hub.asked


def test_an_unreachable_hub_is_said_to_be_so(hub):
    with socket.socket() as deaf:  # it holds a port, and never listens
        deaf.bind(("127.0.0.1", 0))
        hub.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UserError, match=r"could not be fetched .*refused\. Check the network"):
            load_encoder(NAME)


def test_only_a_file_that_the_hub_says_is_absent_is_done_without(hub, caplog):
    del hub.files["preprocessor_config.json"]
    assert load_encoder(NAME).config.standardize_audio and "has no preprocessor_config.json" in caplog.text


def test_a_missing_part_of_the_weights_is_named(hub, tmp_path):
    folder = tmp_path / "model"
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": "one.safetensors"}})
    assert load_encoder(str(folder)).config.width == read_json(folder / "config.json")["hidden_size"]
    write_json(
        folder / "model.safetensors.index.json", {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    )
    with pytest.raises(UserError, match=r"lacks two\.safetensors"):
        load_encoder(str(folder))


def test_the_command_fails_in_one_line_and_writes_nothing(hub, tmp_path):
    hub.faults["preprocessor_config.json"] = (403, "")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    last = hubert_process("export", NAME, tmp_path / "out", env=env, fails=True).err.splitlines()[-1]
    assert last.startswith("error: preprocessor_config.json of someone/tiny could not be fetched")
    assert not (tmp_path / "out").exists()
