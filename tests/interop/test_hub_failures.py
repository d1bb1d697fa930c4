"""A Hub on loopback that is down, refuses or breaks off."""

import socket

import pytest
from loopback_hub import NAME, serving
from support import hubert_process
from test_transformers_exchange import LARGE, save_ours

from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_encoder, load_recognizer
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.publish.export import export
from hubert_lightning.system.files import read_json, write_json


@pytest.fixture
def hub(tmp_path):
    """Its model has the LayerNorms from which standardised audio would be guessed, and wrongly."""
    save_ours(tmp_path / "model.ckpt", Vocabulary(["", " ", "a"]), **LARGE | {"standardize_audio": False})
    export(str(tmp_path / "model.ckpt"), tmp_path / "model")
    with serving(tmp_path / "model", tmp_path / "cache") as server:
        yield server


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
