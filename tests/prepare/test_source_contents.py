"""A source is known by what its files hold, and validation audio is found wherever it lies."""

import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from corpus_helpers import by_id, chirp, write_audio

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.writer import Part
from hubert_lightning.errors import UserError
from hubert_lightning.prepare import contents, overlap
from hubert_lightning.prepare.prepare import prepare, survey


def clips(folder, pitch=200, seconds=1.0, count=6):
    for number in range(count):
        write_audio(folder / f"{number}.wav", chirp(seconds, pitch=pitch + number))
    return folder


def as_released(corpus):
    """0.3.0 kept no digests and no checksums."""
    (corpus / contents.SOURCES_FILE).unlink()
    index = safetensors.numpy.load_file(corpus / "index.safetensors")
    safetensors.numpy.save_file(
        {key: index[key] for key in ("offset", "num_samples", "language")}, corpus / "index.safetensors"
    )


@pytest.mark.parametrize("state", ["finished", "released", "unfinished"])
def test_a_noised_copy_is_not_taken_for_the_clean_one(tmp_path, state):
    clean, noisy = clips(tmp_path / "clean", seconds=10), clips(tmp_path / "noisy", 300, seconds=10)
    prepare(clean, tmp_path / "c", workers=1, part=Part(0, 2) if state == "unfinished" else None)
    if state == "released":
        as_released(tmp_path / "c")
    with pytest.raises(UserError, match=r"noisy/\d\.wav has the same name and size.*prepare into a new folder"):
        prepare(noisy, tmp_path / "c", workers=1)
    assert len(prepare(shutil.copytree(clean, tmp_path / "copy"), tmp_path / "c", workers=1)) == 6


def test_only_touched_files_are_read_again_and_one_changed_byte_is_noticed(tmp_path):
    source = clips(tmp_path / "in")
    prepare(source, tmp_path / "c", workers=1)
    moved, copied = source.rename(tmp_path / "moved"), shutil.copytree(tmp_path / "moved", tmp_path / "copied")
    for folder, reads in (moved, 0), (copied, 6), (copied, 0):
        with mock.patch.object(contents, "digest", wraps=contents.digest) as spy:
            prepare(folder, tmp_path / "c")
        assert spy.call_count == reads
    before = (copied / "4.wav").stat()
    with (copied / "4.wav").open("r+b") as file:
        file.seek(12_345)
        file.write(b"\x55")
    os.utime(copied / "4.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"4\.wav has the same name and size"):
        prepare(copied, tmp_path / "c")


@pytest.mark.parametrize("first", [0, 1])
def test_segments_of_one_recording_never_mix_two_versions_of_it(tmp_path, first):
    """Only one of the two shards takes the recording's digest."""
    write_audio(tmp_path / "talk.wav", np.full(60 * 16000, 0.25))
    (tmp_path / "m.csv").write_text("path,start,end\n" + "".join(f"talk.wav,{n}0,{n + 1}0\n" for n in range(6)))
    prepare(tmp_path / "m.csv", tmp_path / "c", workers=1, part=Part(first, 2))
    notes = json.loads((tmp_path / f"c/.receipts/00000{first}.json").read_text())["notes"]
    write_audio(tmp_path / "talk.wav", np.full(60 * 16000, 0.5))
    if any(digest for _, _, digest in notes["sources"]):
        with pytest.raises(UserError, match="other contents"):
            prepare(tmp_path / "m.csv", tmp_path / "c", workers=1)
    else:
        corpus = prepare(tmp_path / "m.csv", tmp_path / "c", workers=1)
        assert {float(each.audio.min()) for each in by_id(corpus).values()} == {0.5}


def opened(source, form):
    if form == "source":
        return survey(source).catalog
    corpus = source.with_name(f"{source.name}-corpus")
    prepare(source, corpus, workers=1, max_seconds=2)
    if form == "released":
        as_released(corpus)
    return Corpus(corpus)


@pytest.mark.parametrize("valid_form", ["source", "corpus", "released"])
@pytest.mark.parametrize("train_form", ["source", "corpus", "released"])
def test_validation_audio_is_found_in_sources_and_corpora(tmp_path, train_form, valid_form):
    """Both folders have the same names and sizes, and the long recording is cut."""
    for name, pitch in ("dev", 200), ("rest", 300):
        write_audio(clips(tmp_path / "all" / name, pitch, count=2) / "talk.wav", chirp(5, pitch=pitch))
    train, valid = (
        opened(tmp_path / "all", train_form),
        opened(shutil.copytree(tmp_path / "all/dev", tmp_path / "dev"), valid_form),
    )
    ids = [entry["id"] for entry in train.metadata()] if isinstance(train, Corpus) else [train[n].id for n in range(6)]
    assert (
        overlap.overlap(train, valid) == {number for number, id_ in enumerate(ids) if id_.startswith("dev/")} != set()
    )


def test_renamed_copies_and_overlapping_segments_are_found(tmp_path, monkeypatch):
    source = clips(tmp_path / "in")
    shutil.copy(source / "2.wav", tmp_path / "renamed.wav")
    (tmp_path / "train.csv").write_text("path,start,end\nin/0.wav,0,0.4\nin/0.wav,0.4,1\nin/1.wav,,\nin/2.wav,,\n")
    (tmp_path / "valid.csv").write_text("path,start,end\nin/0.wav,0.4,0.6\nrenamed.wav,,\n")
    train, valid = (survey(tmp_path / name).catalog for name in ("train.csv", "valid.csv"))
    assert overlap.overlap(train, valid) == {1, 3}
    monkeypatch.setattr(overlap, "MAX_COMPARISONS", 2)
    assert overlap.overlap(train, valid) == {1}
