"""Every second is as likely to be trained on as any other, and a crop costs no more for lying in a long recording."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import write_corpus, write_labels

from hubert_lightning.corpus import shards, storage
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.jpeg_frames import SHEET_FRAMES, decode_sheets, encode_sheets
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.schedule import turns
from hubert_lightning.data.units import UnitData
from hubert_lightning.frames import HOP, count_frames
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.pack import Levels


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Two talks of five minutes, u0 and u121, and ten minutes of 5 s clips. A frame's unit is its number."""
    folder, rng = tmp_path_factory.mktemp("talks"), np.random.default_rng(0)
    waveforms = [rng.normal(0, 0.1, 16_000 * seconds).astype("f4") for seconds in [300, *[5] * 120, 300]]
    corpus = write_corpus(folder / "corpus", [waveforms])
    units = [np.arange(count_frames(len(each))) for each in waveforms]
    return {"train": corpus, "train_labels": write_labels(folder / "labels", corpus, units, 15_000)}


@pytest.mark.parametrize(("tables", "noise"), [((), Noise()), ((Levels,), Noise(probability=1e-9))])
def test_talks_are_half_of_what_is_trained_on_and_only_their_crops_are_read(talks, monkeypatch, tables, noise):
    data, fetched, read_bytes = UnitData(**talks, noise=noise), [], storage.read_bytes
    data.serve(InputSpec(tables=tables))
    whole = {each.metadata["id"]: torch.from_numpy(each.audio) for each in Corpus(talks["train"]).read(range(122))}

    def counted(folder, name, span=None):
        fetched.append(len(found := read_bytes(folder, name, span)) * (folder == talks["train"]))
        return found

    for module in (shards, storage):
        monkeypatch.setattr(module, "read_bytes", counted)
    batch = data.training_packs()(*range(data.schedule.streams[0].packs_per_pass))
    lengths = np.array(batch.pack.num_samples)
    assert lengths[np.isin(batch.ids, ["u0", "u121"])].sum() / lengths.sum() == pytest.approx(0.5, abs=0.03)
    assert sum(fetched) < 2.5 * data.corpora["train"][0].shards[0]["bytes"]  # whole talks would make it 10 times
    first_units = batch.targets[0, batch.pack.frames.bounds[:-1]].tolist()
    for name, crop, first in zip(batch.ids, batch.pack.waveforms, first_units, strict=True):
        assert crop.equal(whole[name][first * HOP :][: len(crop)])


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=50), st.integers(1, 800))
def test_each_utterance_and_all_together_get_their_share_to_within_a_crop(frames, crop):
    frames = np.array(frames)
    taken = turns(frames, crop) * np.minimum(frames, crop)
    assert (taken[frames <= crop] == frames[frames <= crop]).all() and (abs(taken - frames) < crop).all()
    assert abs(taken.sum() - frames.sum()) <= crop / 2 + 1 and taken.all()


@pytest.mark.parametrize("wanted", [range(3), range(490, 510), range(1000, 1003)])
def test_a_stretch_of_video_needs_only_its_own_sheets(wanted):
    frames = np.broadcast_to((np.arange(1003) % 250).astype("u1")[:, None, None], (1003, 96, 96))
    sheets = list(encode_sheets(frames).items())[wanted.start // SHEET_FRAMES : wanted[-1] // SHEET_FRAMES + 1]
    found = decode_sheets({name: io.BytesIO(data) for name, data in sheets}, 1003, wanted)
    np.testing.assert_allclose(found, frames[wanted], atol=1)
