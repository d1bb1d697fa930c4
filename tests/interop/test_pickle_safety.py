"""No file of any kind gets to run code. The payloads here would only make a file in the test's folder."""

import json
import os

import joblib
import numpy as np
import pytest
import torch
from interop_helpers import fairseq_settings, fairseq_tensors, save_fairseq, torchaudio_model

from hubert_lightning.checkpoint.format import read_checkpoint
from hubert_lightning.cli.import_model import import_model
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_encoder


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture(params=["os", "builtins", "numpy"])
def payload(request, tmp_path):
    mark = str(tmp_path / "ran")
    calls = {"os": (os.mkdir, mark), "builtins": (exec, f"open({mark!r}, 'w')"), "numpy": (np.savetxt, mark, [1])}
    yield Call(*calls[request.param])
    assert not (tmp_path / "ran").exists()


def is_inert(payload):
    return payload.call[0] is np.savetxt


@pytest.mark.parametrize("legacy", [False, True])
def test_fairseq_file(tmp_path, payload, legacy):
    tensors = fairseq_tensors(torchaudio_model())
    path = save_fairseq(tmp_path / "m.pt", legacy, model=tensors, cfg=fairseq_settings(), criterion=payload)
    if is_inert(payload):
        assert load_encoder(path).config.layers == 2
    else:
        with pytest.raises(UserError, match="could run code"):
            load_encoder(path)


def test_our_checkpoint(tmp_path, payload):
    torch.save({"hubert": {"format": "model", "version": 1}, "callbacks": payload}, tmp_path / "m.ckpt")
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(tmp_path / "m.ckpt")


def test_torchaudio_file_and_transformers_folder(tmp_path, payload):
    torch.save({**torchaudio_model().state_dict(), "aux.extra": payload}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hubert"}))
    for model in (tmp_path / "pytorch_model.bin", tmp_path):
        with pytest.raises(UserError, match="hubert import|tensor" if is_inert(payload) else "could run code"):
            load_encoder(str(model))


@pytest.mark.parametrize("in_array", [False, True])
def test_kmeans_file(tmp_path, payload, in_array):
    joblib.dump(np.array([payload], object) if in_array else payload, tmp_path / "km.bin")
    with pytest.raises(UserError, match=r"could run code|not a fitted"):
        import_model(str(tmp_path / "km.bin"), tmp_path / "out", features="mfcc")


@pytest.mark.parametrize("share", [0, 0.01, 0.5])
@pytest.mark.parametrize("legacy", [False, True])
def test_cut_files_are_refused(tmp_path, share, legacy):
    path = tmp_path / "m.pt"
    save_fairseq(path, legacy, model=fairseq_tensors(torchaudio_model()), cfg=fairseq_settings())
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(UserError, match="damaged"):
        load_encoder(str(path))
