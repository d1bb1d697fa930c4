from collections import defaultdict

import numpy as np
import pytest
from corpus_helpers import by_id, contents

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.prepare.synthetic.speech import VARIANTS, synthesize


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    synthesize(folder, minutes=3)
    return folder


def test_the_splits_are_transcribed_and_share_no_voice(folder, tmp_path):
    train, valid = (prepare(folder / split, tmp_path / split, workers=1) for split in ("train", "valid"))
    assert 162 <= train.header["seconds"] < 170 and 18 <= valid.header["seconds"] < 26
    assert train.header["speakers"] == 32
    assert not set(VARIANTS["train"].split()) & set(VARIANTS["valid"].split())
    for utterance in (by_id(train) | by_id(valid)).values():
        assert utterance.metadata["text"].isupper() and 2 <= len(utterance.audio) / 16000 <= 8


def test_phones_tile_the_audio_and_pauses_are_quiet(folder, tmp_path):
    utterances = by_id(prepare(folder / "valid", tmp_path, workers=1))
    ends, loudness = defaultdict(float), defaultdict(list)
    for line in (folder / "valid.phones.ctm").read_text(encoding="utf-8").splitlines():
        id_, _, start, duration, phone = line.split()
        assert float(start) == pytest.approx(ends[id_]) and not set(phone) & set("ˈˌ")
        ends[id_] += float(duration)
        loudness[phone].append(utterances[id_].audio[int(float(start) * 16000) : int(ends[id_] * 16000)].std())
    assert ends == pytest.approx({id_: len(item.audio) / 16000 for id_, item in utterances.items()}, abs=0.002)
    assert len(loudness) > 30
    assert np.mean(loudness["SIL"]) < 0.1 * np.mean(loudness["ə"])


def test_it_repeats_and_keeps_what_is_there(folder, tmp_path):
    (tmp_path / ".again.partial/train/left by a killed run").mkdir(parents=True)
    synthesize(tmp_path / "again", minutes=3)
    synthesize(tmp_path / "again", minutes=3)
    assert contents(tmp_path / "again") == contents(folder)
    assert [path.name for path in tmp_path.iterdir()] == ["again"]
    with pytest.raises(UserError, match="seed=0"):
        synthesize(folder, minutes=3, seed=1)
    with pytest.raises(UserError, match="other files"):
        synthesize(tmp_path, minutes=3)
