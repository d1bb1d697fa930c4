"""Damaged and joined files keep what decodes, at its own time. None is ever shortened in silence."""

from fractions import Fraction

import av
import numpy as np
import pytest
from corpus_helpers import by_id, chirp, reasons, similarity, write_audio, write_with_ffmpeg
from support import hubert, read_audio, refusal

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError
from hubert_lightning.media.audio import resampled_blocks
from hubert_lightning.media.decoders import open_decoder

FFMPEG = {
    "tagged.mp3": ("mp3", {}),
    "bare.mp3": ("mp3", {"write_xing": "0", "id3v2_version": "0"}),
    "x.m4a": ("aac", {"movflags": "faststart"}),
    "x.opus": ("libopus", {}),
    "x.webm": ("libopus", {"cluster_time_limit": "500"}),
    "x.aac": ("aac", {}),
    "x.mp2": ("mp2", {}),
    "x.ac3": ("ac3", {}),
}


def encoded(folder, name, seconds, rate=48000, pitch=200):
    path, audio = folder / name, chirp(seconds, rate, pitch)
    audio += np.random.default_rng(0).normal(0, 0.01, len(audio))  # or an Ogg page would last for seconds
    if name in FFMPEG:
        return write_with_ffmpeg(path, audio, rate, FFMPEG[name][0], **FFMPEG[name][1]).read_bytes()
    return write_audio(path, audio, rate).read_bytes()


def decoded(data):
    with open_decoder(data) as decoder:
        return np.concatenate(list(resampled_blocks(decoder))), decoder.lost_seconds


def zeroed(data, share, count=600):
    place = int(share * len(data))
    return data[:place] + bytes(count) + data[place + count :]


@pytest.mark.parametrize("name", ["x.flac", "x.ogg", *(name for name in FFMPEG if name != "x.aac")])
def test_silence_stands_for_damage_and_what_follows_keeps_its_time(tmp_path, name):
    data = encoded(tmp_path, name, 14)
    (whole, none), (audio, lost) = decoded(data), decoded(zeroed(data, 0.4))
    assert none == 0 and 0 < lost < 3
    assert len(audio) == pytest.approx(len(whole), abs=500)
    for stretch in (slice(16_000), slice(200_000, 216_000)):
        assert similarity(audio[stretch], whole[stretch]) > 0.99


@pytest.mark.parametrize("name", ["x.mp3", "x.aac"])
def test_damage_at_a_variable_bit_rate_is_measured(tmp_path, name):
    data = encoded(tmp_path, name, 10)
    audio, lost = decoded(zeroed(data, 0.4, len(data) // 10))
    assert lost == pytest.approx(1, abs=0.3) and len(audio) > 8.8 * 16_000


def test_a_file_that_is_mostly_damage_is_refused(tmp_path):
    data = encoded(tmp_path, "tagged.mp3", 5)
    (tmp_path / "x.mp3").write_bytes(zeroed(data, 0.3, len(data) // 2))
    with pytest.raises(UserError, match="over 25% of it cannot be decoded"):
        read_audio(tmp_path / "x.mp3")


@pytest.mark.parametrize("rates", [(48000, 48000), (48000, 24000)])
@pytest.mark.parametrize(
    "name",
    ["x.mp3", "tagged.mp3", "x.ogg", "x.opus", "x.m4a", "x.flac", "x.wav", "x.aiff", "x.au", "x.caf", "x.nist"],
)
def test_joined_files_are_their_parts_in_turn(tmp_path, name, rates):
    short, long = encoded(tmp_path, name, 1, rates[0]), encoded(tmp_path, name, 3, rates[1], pitch=700)
    for parts in ([short, long, short], [long, long]):
        expected = np.concatenate([decoded(part)[0] for part in parts])
        audio, lost = decoded(b"".join(parts))
        assert lost == 0 and len(audio) == pytest.approx(len(expected), abs=4)
        assert similarity(audio[:79_000], expected[:79_000]) > 0.99
        (tmp_path / name).write_bytes(b"".join(parts))
        segment = read_audio(tmp_path / name, 3.6, 4.6)
        assert similarity(segment, expected[57_600:73_600]) > 0.99


@pytest.mark.parametrize("name", ["bare.mp3", "x.aac"])
def test_a_stream_may_change_its_rate(tmp_path, name):
    audio, lost = decoded(encoded(tmp_path, name, 2) + encoded(tmp_path, name, 2, 32000))
    assert lost == 0 and len(audio) / 16_000 == pytest.approx(4, abs=0.15)


def test_cover_art_between_joined_mp3s_is_no_damage(tmp_path):
    part = encoded(tmp_path, "bare.mp3", 2)
    picture = b"APIC" + np.random.default_rng(0).bytes(16_380)
    tagged = b"ID3\3\0\0\0\1\0\0" + picture + part + b"TAG" + bytes(125)
    audio, lost = decoded(3 * tagged)
    assert lost == 0 and len(audio) == pytest.approx(3 * len(decoded(part)[0]), abs=4)


def test_what_cannot_be_kept_whole_is_refused(tmp_path):
    (tmp_path / "copied.flac").write_bytes(2 * encoded(tmp_path, "x.flac", 1, 16_000))
    with pytest.raises(UserError, match="2 FLAC files end to end"):
        read_audio(tmp_path / "copied.flac")
    first, whole = encoded(tmp_path, "x.wav", 1), encoded(tmp_path, "x.wav", 3)
    (tmp_path / "stale.wav").write_bytes(first[:44] + whole[44:])  # the recorder last wrote its header after 1 s
    with pytest.raises(UserError, match="header leaves out the last 192,000"):
        read_audio(tmp_path / "stale.wav")
    for trailer in (b"LIST" + (9000).to_bytes(4, "little") + b"x" * 9000, bytes(9000), b"TAG" + b"x" * 125):
        assert len(decoded(first + trailer)[0]) == 16_000


def test_a_dropout_in_the_timestamps_does_not_move_what_follows(tmp_path):
    audio = chirp(6)
    with av.open(str(tmp_path / "x.mka"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        for second in (0, 1, 2, 4, 5):
            frame = av.AudioFrame.from_ndarray(audio[None, second * 16_000 :][:, :16_000], format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 16_000, second * 16_000, Fraction(1, 16_000)
            container.mux(stream.encode(frame))
    audio[48_000:64_000] = 0
    np.testing.assert_allclose(read_audio(tmp_path / "x.mka"), audio, atol=1e-4)


def test_prepare_keeps_a_long_mp3_that_is_damaged_near_its_end_and_names_it(tmp_path):
    (tmp_path / "in").mkdir()
    talk = write_with_ffmpeg(tmp_path / "x.mp3", np.tile(chirp(5, 48000), 10), 48000, "mp3").read_bytes()
    (tmp_path / "in/damaged.mp3").write_bytes(zeroed(talk, 0.98))
    (tmp_path / "in/joined.mp3").write_bytes(2 * talk)
    log = hubert("prepare", tmp_path / "in", tmp_path / "out", "--workers=1").err
    assert "damaged.mp3 is damaged" in log and "joined.mp3" not in log
    pieces = by_id(Corpus(tmp_path / "out"))
    for name, seconds in (("damaged", 50), ("joined", 100)):
        kept = sum(len(piece.audio) for id_, piece in pieces.items() if id_.startswith(name))
        assert kept / 16_000 == pytest.approx(seconds, abs=0.03)


def test_damage_is_listed_counts_as_lost_hours_and_never_leaves_words_without_audio(tmp_path):
    (tmp_path / "in").mkdir()
    data = encoded(tmp_path, "tagged.mp3", 10)
    for name, count in (("scratched", 300), ("holed", len(data) // 5)):
        (tmp_path / f"in/{name}.mp3").write_bytes(zeroed(data, 0.5, count))
        (tmp_path / f"in/{name}.txt").write_text("SOME WORDS")
    hubert("prepare", tmp_path / "in", tmp_path / "with", "--workers=1", "--max-reject-share=0.6")
    assert list(by_id(Corpus(tmp_path / "with"))) == ["scratched"]
    assert "would not match" in reasons(tmp_path / "with")["holed"]
    assert "damaged in places" in reasons(tmp_path / "with")["scratched"]
    assert "10% of the audio" in refusal(
        "prepare", tmp_path / "in", tmp_path / "out", "--workers=1", "--no-transcripts"
    )
