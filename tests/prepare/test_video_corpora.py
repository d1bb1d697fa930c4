"""Choosing, storing and reading video, and what is done with bad clips."""

import io
import json
import logging
import tarfile

import av
import numpy as np
import pytest
import webdataset
from corpus_helpers import chirp, contents, reasons, write_audio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from video_helpers import distance, mouths_of, numbered, numbers_in, videos, write_numbered, write_video

from hubert_lightning.corpus import jpeg_frames as sheets
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.summary import describe
from hubert_lightning.corpus.writer import Part
from hubert_lightning.errors import UserError
from hubert_lightning.media.video import media_streams, stream_mouths
from hubert_lightning.prepare.prepare import prepare, survey


@pytest.fixture
def crops(tmp_path):
    (tmp_path / "crops").mkdir()
    for name in "ab":
        write_numbered(tmp_path / f"crops/{name}.mp4")
    return tmp_path / "crops"


def test_ready_crops_are_kept_by_default_and_stock_webdataset_reads_them(crops, tmp_path):
    corpus = prepare(crops, tmp_path / "corpus", 1)
    assert corpus.has_video and describe(corpus)["video"] and survey(crops, video=True).utterances == len(corpus)
    assert next(corpus.read(range(1))).video is None
    frames = next(corpus.read(range(1), video=True)).video
    assert frames.shape == (25, 96, 96) and frames.dtype == np.uint8 and frames.flags.writeable
    assert distance(frames, np.stack([numbered(number) for number in range(25)])) < 2
    sample, _ = webdataset.WebDataset(str(tmp_path / "corpus/shard-000000.tar"), shardshuffle=False).decode("l8")
    assert np.array_equal(sample["mouth00.jpg"].reshape(-1, 96, 96), frames)
    prepare(crops, tmp_path / "again", 1, video=True)
    assert contents(tmp_path / "again") == contents(tmp_path / "corpus")


@settings(max_examples=8)
@given(st.sampled_from([1, 2, 499, 500, 501, 1000, 1003]))
def test_sheets_hold_any_number_of_frames(count):
    encoded = sheets.encode_sheets(np.stack([numbered(number) for number in range(count)]))
    files = {name: io.BytesIO(data) for name, data in encoded.items()}
    assert numbers_in(sheets.decode_sheets(files, count, range(count))).tolist() == list(range(count))
    with pytest.raises((KeyError, ValueError)):
        sheets.decode_sheets(files, count + 1, range(count + 1))


def test_a_damaged_sheet_is_named(crops, tmp_path):
    corpus, shard = prepare(crops, tmp_path / "corpus", 1), tmp_path / "corpus/shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"\xff\xd8\xff\xe0", bytes(4)))
    with pytest.raises(UserError, match="is damaged at 000000-000000"):
        videos(corpus)


def test_other_sources_stay_audio_only(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hubert_lightning"), "propagate", True)
    caplog.set_level(logging.INFO, "hubert_lightning")
    scene = write_video(tmp_path / "scene.mp4", [np.tile(numbered(1), (2, 2))] * 5)
    corpus = prepare(scene, tmp_path / "default", 1)
    assert not corpus.has_video and "Add --video" in caplog.text
    prepare(scene, tmp_path / "refused", 1, video=False)
    assert contents(tmp_path / "default") == contents(tmp_path / "refused")
    with tarfile.open(tmp_path / "default/shard-000000.tar") as tar:
        assert tar.getnames() == ["000000-000000.flac", "000000-000000.json"]
    with pytest.raises(UserError, match=r"has no video.*prepare --video"):
        videos(corpus)


def test_cover_art_is_not_video(crops, tmp_path):
    Image.fromarray(numbered(1)).save(cover := io.BytesIO(), "JPEG")
    with av.open(str(tmp_path / "song.m4a"), "w", format="mp4") as container:
        sound, art = container.add_stream("aac", rate=16000, layout="mono"), container.add_stream("mjpeg")
        art.width, art.height, art.pix_fmt = 96, 96, "yuvj420p"
        art.disposition = av.stream.Disposition.attached_pic
        frame = av.AudioFrame.from_ndarray(chirp(0.5)[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts, packet = 16000, 0, av.Packet(cover.getvalue())
        packet.stream = art
        container.mux([packet, *sound.encode(frame), *sound.encode(None)])
    assert media_streams(tmp_path / "song.m4a") == media_streams(write_audio(tmp_path / "a.wav")) == (True, False)
    assert media_streams(crops / "a.mp4") == (True, True)
    assert media_streams(write_numbered(tmp_path / "silent.mp4", audio=None)) == (False, True)
    assert not prepare(tmp_path / "song.m4a", tmp_path / "corpus", 1).has_video
    with pytest.raises(UserError, match="No video was found"):
        prepare(tmp_path / "song.m4a", tmp_path / "wanted", 1, video=True)
    with pytest.raises(UserError, match=r"song\.m4a: no video"):
        mouths_of(tmp_path / "song.m4a")
    with pytest.raises(UserError, match=r"absent\.mp4: unreadable"):
        media_streams(tmp_path / "absent.mp4")


@pytest.mark.parametrize("finished", [False, True])
def test_a_corpus_from_before_video_goes_on_without(crops, tmp_path, finished):
    folder = tmp_path / "corpus"
    prepare(crops, folder, 1, video=False, part=None if finished else Part(0, 2))
    file = folder / ("corpus.json" if finished else ".receipts/settings.json")
    stored = json.loads(file.read_text())
    del stored.get("settings", stored)["video"]
    file.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"video=False \(now True\)"):
        prepare(crops, folder, 1, video=True)
    assert prepare(crops, folder, 1).fingerprint == prepare(crops, tmp_path / "sound", 1, video=False).fingerprint
    assert not Corpus(folder).has_video


def test_five_column_manifests_and_tars(crops, tmp_path):
    write_numbered(tmp_path / "lips.mp4", audio=None)
    write_audio(tmp_path / "voice.wav", chirp(1))
    (tmp_path / "train.tsv").write_text(".\ntalk/1\tlips.mp4\tvoice.wav\t25\t16000\n")
    assert numbers_in(videos(prepare(tmp_path / "train.tsv", tmp_path / "a", 1))["talk/1"]).tolist() == list(range(25))
    write_numbered(tmp_path / "lips.mp4", 26, audio=None)
    with pytest.raises(UserError, match="video_files"):
        prepare(tmp_path / "train.tsv", tmp_path / "a", 1)
    (tmp_path / "lips.mp4").unlink()
    assert not prepare(tmp_path / "train.tsv", tmp_path / "b", 1).has_video
    with tarfile.open(tmp_path / "clips.tar", "w") as tar:
        tar.add(crops / "a.mp4", "a.mp4")
    assert numbers_in(videos(prepare(tmp_path / "clips.tar", tmp_path / "c", 1))["a"]).tolist() == list(range(25))


def spoil(path, numbers):
    """Overwrite the start of these video packets."""
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux(video=0)]
    with path.open("r+b") as file:
        for number in numbers:
            file.seek(places[number])
            file.write(b"\xff" * 8)


def test_bad_clips_are_listed_and_a_little_damage_is_bridged(crops, tmp_path):
    write_numbered(crops / "silent.mp4", audio=None)
    write_audio(crops / "voice.wav")
    write_video(crops / "black.mp4", [np.zeros((96, 96), np.uint8)] * 25)
    write_numbered(crops / "late.mkv", times=1 + np.arange(25) / 25, audio=chirp(2))
    spoil(write_numbered(crops / "ruined.mp4", 50), range(5, 45, 2))
    spoil(write_numbered(crops / "scratched.mp4", 75), [30])
    kept = videos(prepare(crops, tmp_path / "corpus", 1, max_reject_share=1))
    assert sorted(kept) == ["a", "b", "scratched"]
    assert numbers_in(kept["scratched"])[40:].tolist() == list(range(40, 75))
    assert {id_: reason.partition(" (")[0] for id_, reason in reasons(tmp_path / "corpus").items()} == {
        "silent": "unreadable",
        "voice": "no video",
        "black": "damaged picture",
        "late": "out of step",
        "ruined": "damaged picture",
    }


@settings(max_examples=25)
@given(st.integers(0, 2**31))
def test_random_damage_gives_frames_or_a_plain_error(tmp_path_factory, seed):
    path, random = tmp_path_factory.mktemp("fuzz") / f"a.{('mp4', 'mkv', 'avi')[seed % 3]}", np.random.default_rng(seed)
    data = np.frombuffer(write_numbered(path, 12, audio=None).read_bytes(), np.uint8).copy()
    data[random.integers(len(data), size=12)] = random.integers(256, size=12)
    path.write_bytes(data)
    try:
        assert mouths_of(path).shape[1:] == (96, 96)
    except UserError as error:
        assert str(error).startswith(f"{path}: ")


def test_a_long_file_comes_in_blocks(tmp_path):
    blocks = list(stream_mouths(write_numbered(tmp_path / "a.mp4", 12, rate=1, audio=None)))
    assert [len(block) for block in blocks] == [250, 50]


def test_grid_crops(real_data, tmp_path):
    for name in "bbaf2n", "pbio7a":
        (tmp_path / f"{name}.mp4").symlink_to(real_data / f"grid/mouths/{name}.mp4")
    kept = videos(prepare(tmp_path, tmp_path / "corpus", 1))
    assert kept["pbio7a"].shape == (74, 96, 96)  # its damage was encoded as part of the picture
    assert distance(kept["bbaf2n"], mouths_of(tmp_path / "bbaf2n.mp4")[:74]) < 1.5
