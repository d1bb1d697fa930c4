import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from support import TINY, fit_arguments, hubert, refusal, tone_corpus, write_corpus, write_labels

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.data.units import UnitData
from hubert_lightning.errors import UserError
from hubert_lightning.frames import HOP, count_samples
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Levels
from hubert_lightning.system.transfer import _tensors


def test_every_target_belongs_to_its_frame_at_every_crop(tmp_path):
    audio = (np.arange(count_samples(52) + 111) // HOP / 128).astype("f4")  # each sample tells its frame
    corpus = write_corpus(tmp_path / "corpus", [[audio]])
    labels = write_labels(tmp_path / "labels", corpus, [np.arange(52)], 52)
    read = UnitData(train=corpus, train_labels=labels, crop_seconds=1, min_seconds=0).training_packs()
    offsets = set()
    for batch in map(read, range(30)):
        assert batch.targets[0].tolist() == (batch.pack.waveforms[0][::HOP][:50] * 128).tolist()
        offsets.add(int(batch.targets[0, 0]))
    assert offsets == {0, 1, 2}


def test_stock_webdataset_joins_audio_and_labels_by_key(tones):
    audio, labels = (
        list(webdataset.WebDataset(f"{tones[name]}/shard-000000.tar", shardshuffle=False))
        for name in ("valid", "valid_labels")
    )
    assert [sample["__key__"] for sample in audio] == [sample["__key__"] for sample in labels]
    assert len(audio) == 7 and "flac" in audio[0] and "units.npy" in labels[0]


def cut_at_a_header(corpus, labels):
    path = corpus / "shard-000001.tar"
    path.write_bytes(path.read_bytes()[: Corpus(corpus).index["offset"][4]])
    return "corpus/shard-000001.tar"


def delete_labels(corpus, labels):
    (labels / "shard-000002.tar").unlink()
    return "labels/shard-000002.tar"


def swap_labels(corpus, labels):
    first, second = labels / "shard-000000.tar", labels / "shard-000001.tar"
    assert first.stat().st_size == second.stat().st_size
    data = first.read_bytes()
    shutil.copy(second, first)
    second.write_bytes(data)
    return "labels/shard-000000.tar"


@pytest.mark.parametrize("harm", [cut_at_a_header, delete_labels, swap_labels])
def test_a_damaged_shard_is_named_before_the_first_step_and_when_read(tmp_path, harm):
    corpus, labels = tone_corpus(tmp_path, [3, 3, 3])
    name = harm(Path(corpus), Path(labels))
    assert name in refusal(*fit_arguments({"train": corpus, "train_labels": labels}, tmp_path / "fit"))
    assert not (tmp_path / "fit" / "metrics.jsonl").exists()
    with pytest.raises(UserError, match=name):
        list(zip(Corpus(corpus).read(range(9)), LabelSet(labels).read(range(9)), strict=True))


@pytest.mark.parametrize("place", [0.02, 0.5, 0.97])
def test_zeros_inside_an_utterance_are_named(tmp_path, place):
    corpus = write_corpus(tmp_path / "corpus", [[np.random.default_rng(0).normal(0, 0.1, 80_000)]])
    (sample,), shard = Corpus(corpus).samples(range(1)), Path(corpus, "shard-000000.tar")
    with shard.open("r+b") as file:
        file.seek(512 + int(place * len(sample["flac"])))
        file.write(bytes(min(3000, len(sample["flac"]) - file.tell() + 512)))
    with pytest.raises(UserError, match=r"shard-000000\.tar is damaged at 000000-000000"):
        list(Corpus(corpus).read(range(1)))


@pytest.mark.parametrize("place", [513, 512 + 128], ids=["header", "ids"])
def test_damaged_labels_are_named_before_they_are_trained_on(tmp_path, place):
    corpus, labels = tone_corpus(tmp_path, [3, 3])
    with Path(labels, "shard-000001.tar").open("r+b") as file:
        file.seek(place)
        file.write(bytes(100))
    message = refusal(*fit_arguments({"train": corpus, "train_labels": labels}, tmp_path / "fit"))
    assert "labels/shard-000001.tar does not match its checksum" in message and "`hubert label`" in message


@pytest.mark.parametrize(("workers", "standardized"), [(0, False), (2, False), (1, True)])
def test_batches_of_any_size_arrive_whole_and_stay_so_while_buffers_are_reused(tones, workers, standardized):
    data = UnitData(**tones, pack_seconds=4, crop_seconds=1.6, min_seconds=0)
    data.serve(Encoder(EncoderConfig(**TINY, standardize_audio=standardized)).input_spec)
    passes, read = [range(first, first + 1 + first * 7 % 5) for first in range(30)], data.training_packs()
    arrived = list(PackLoader(read, passes, workers, torch.device("cpu")))
    for found, expected in zip(arrived, (read(*numbers) for numbers in passes), strict=True):
        assert (found.ids, found.seeds) == (expected.ids, expected.seeds) and found.pack.audio.equal(
            expected.pack.audio
        )
        torch.testing.assert_close(_tensors(found), _tensors(expected), rtol=0, atol=0)
        assert not workers or len({tensor.untyped_storage().data_ptr() for tensor in _tensors(found)[1:]}) == 1


def test_decoding_only_the_crop_gives_the_same_batch(tones):
    data, batches = UnitData(**tones, pack_seconds=4, crop_seconds=1, min_seconds=0), []
    for tables in ((), (Levels,)):  # the level is the whole utterance's, so all of it is decoded
        data.serve(InputSpec(tables=tables))
        batches.append(data.training_packs()(*range(6)))
    assert batches[0].pack.audio.equal(batches[1].pack.audio) and batches[0].targets.equal(batches[1].targets)


def test_labels_that_are_made_anew_under_a_reader_are_refused(tmp_path):
    corpus, labels = tone_corpus(tmp_path, [3])
    reader = LabelSet(labels)
    before = [each.units for each in reader.read(range(3))]
    (tmp_path / "labels").rename(tmp_path / "set-aside")
    write_labels(tmp_path / "labels", corpus, [3 - units for units in before], 4)
    with pytest.raises(UserError, match="checksum"):
        list(reader.read(range(3)))


def test_verify_finds_a_flipped_byte(tmp_path):
    _, labels = tone_corpus(tmp_path, [3])
    assert hubert("info", labels, "--verify", "--json").json["utterances"] == 3
    with Path(labels, "shard-000000.tar").open("r+b") as file:
        file.seek(700)
        file.write(b"\xff")
    assert "shard-000000.tar does not match its checksum" in refusal("info", labels, "--verify")


def test_labels_that_do_not_fit_are_refused(tones, tmp_path):
    sequences = [each.units for each in LabelSet(tones["valid_labels"]).read(range(11))]
    other = write_labels(tmp_path / "other", tones["valid"], sequences, 4, codebook="another")
    constant = write_labels(tmp_path / "constant", tones["valid"], [0 * units for units in sequences], 4)
    assert "different codebooks" in refusal(*fit_arguments(tones | {"valid_labels": other}, tmp_path))
    assert "entropy of 0.000 bits" in refusal(
        *fit_arguments({"train": tones["valid"], "train_labels": constant}, tmp_path)
    )
    assert "another corpus" in refusal(*fit_arguments(tones | {"train_labels": tones["valid_labels"]}, tmp_path))


@pytest.mark.parametrize(
    ("sampling", "share"),
    [
        (Sampling(), 0.1),
        (Sampling(temperature=2), 0.25),
        (Sampling(weights=[3, 1]), 0.75),
        (Sampling(by="language", temperature=1e6), 1 / 2 * 4 / 22),
    ],
)
def test_several_corpora_are_drawn_in_the_proportions_asked(tmp_path, sampling, share):
    corpora, labels, units = [], [], np.arange(10) % 2
    for name, count, level, languages in (("small", 4, 0.25, ["en"]), ("large", 36, 0.5, ["en", "fr"])):
        corpora.append(
            write_corpus(tmp_path / name, [[np.full(count_samples(10), level)] * count], languages=languages)
        )
        labels.append(write_labels(tmp_path / f"{name}-labels", corpora[-1], [units] * count, 2))
    data = UnitData(train=corpora, train_labels=labels[::-1], sampling=sampling, pack_seconds=0.2, min_seconds=0)
    levels = Counter(float(batch.pack.audio[0]) for batch in map(data.training_packs(), range(200)))
    assert levels[0.25] / 200 == pytest.approx(share, abs=0.01)
