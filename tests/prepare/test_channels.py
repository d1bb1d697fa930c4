"""Choosing channels, mixing them down, and LDC's two-channel coding."""

import io
import json
from unittest import mock

import av
import desphere
import numpy as np
import pytest
import soundfile
from corpus_helpers import CALL, A, B, prepared, similarity, write_audio, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_audio

from hubert_lightning.errors import UserError
from hubert_lightning.media.channels import Mixer
from hubert_lightning.prepare.overlap import overlap
from hubert_lightning.prepare.prepare import prepare, survey


def write_stereo_aac(path, audio):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=16000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio.T), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def test_channels_in_opposite_phase_give_the_speech(tmp_path):
    flipped = np.column_stack([A, -A])
    assert prepared(write_files(tmp_path, {"x.flac": flipped})) == {"x": (None, "A")}
    assert np.array_equal(read_audio(tmp_path / "x.flac"), A)
    assert similarity(read_audio(write_stereo_aac(tmp_path / "x.m4a", flipped)), A) > 0.98


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(gains=st.lists(st.sampled_from([-1, -0.8, 0.8, 1]), min_size=2, max_size=6), seed=st.integers(0, 99))
def test_a_mix_keeps_quiet_speech_that_follows_loud_music_and_leaves_other_audio_an_average(gains, seed):
    rng = np.random.default_rng(seed)
    music, speech = rng.standard_normal((2, 3000), np.float32)
    voices = 0.01 * (np.outer(gains, speech) + 0.2 * rng.standard_normal((len(gains), 3000)))
    mixed = Mixer(1000)(np.hstack([np.tile(music, (len(gains), 1)), voices]).astype(np.float32))
    np.testing.assert_allclose(mixed[:3000], music, atol=1e-5)
    assert abs(similarity(mixed[3010:], speech[10:])) > 0.9 and mixed[3010:].std() > 0.004
    others = rng.standard_normal((len(gains), 3000), np.float32)
    np.testing.assert_allclose(Mixer(1000)(others), others.mean(axis=0), atol=1e-6)


def test_a_channel_is_chosen_by_ffmpeg_and_in_joined_files(tmp_path):
    write_stereo_aac(tmp_path / "x.m4a", CALL)
    (tmp_path / "joined.wav").write_bytes(2 * write_audio(tmp_path / "one.wav", CALL).read_bytes())
    found = prepared(write_files(tmp_path, {"m.csv": "path,channel\nx.m4a,right\njoined.wav,1\n"}) / "m.csv")
    assert similarity(found["x#1"][1], CALL[:, 1]) > 0.98
    np.testing.assert_allclose(found["joined#1"][1], np.tile(CALL[:, 1], 2), atol=1e-4)


def test_a_corpus_knows_its_channels_and_durations_but_need_not(tmp_path):
    def manifest(name, columns="", cells=""):
        return write_files(tmp_path, {"c.wav": CALL, name: f"id,path{columns}\nx,c.wav{cells}\n"}) / name

    prepare(manifest("m.csv", ",duration", ",2.3"), tmp_path / "out", workers=1)
    for columns, cells in (",duration", ",1.5"), (",duration,channel", ",2.3,0"):
        with pytest.raises(UserError, match="was made with selection"):
            prepare(manifest("m.csv", columns, cells), tmp_path / "out", workers=1)
    header = json.loads((tmp_path / "out/corpus.json").read_text())
    assert header["settings"]["source"]["fingerprint"] == "4ec5dcf7b3761aca"  # as release 0.3.0 gives for this source
    del header["settings"]["selection"], header["settings"]["speech_only"]
    (tmp_path / "out/corpus.json").write_text(json.dumps(header))
    assert len(prepare(manifest("m.csv", ",duration", ",2.3"), tmp_path / "out", workers=1)) == 1

    left, right = (survey(manifest(f"{side}.csv", ",channel", f",{side}")).catalog for side in "01")
    assert (overlap(left, right), overlap(left, survey(manifest("m.csv")).catalog)) == (set(), {0})


def shortened(codes):
    """A SPHERE file of (samples, channels) mu-law codes, in shorten's plainest form: each sample is Rice-coded."""

    def rice(value, bits):
        return "0" * (value >> bits) + format(value % (1 << bits) | 1 << bits, "b")

    values = np.where(codes > 127, 255 - codes.astype(int), codes.astype(int) - 128)
    bits = "".join(rice(9, 2) + rice(value, 9) for value in (8, codes.shape[1], 200, 0, 0, 0))
    for blocks in values.reshape(-1, 200, codes.shape[1]):
        for block in blocks.T.tolist():
            bits += rice(0, 2) + rice(6, 3) + "".join(rice(2 * v if v >= 0 else -2 * v - 1, 7) for v in block)
    bits += rice(4, 2)
    bits += "0" * (-len(bits) % 32)
    header = (
        f"NIST_1A\n   1024\nchannel_count -i {codes.shape[1]}\nsample_count -i {len(codes)}\nsample_rate -i 8000\n"
        "sample_n_bytes -i 1\nsample_byte_format -s1 1\nsample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    )
    return header.ljust(1024).encode() + b"ajkg\x02" + int(bits, 2).to_bytes(len(bits) // 8)


def test_shortened_mu_law_equals_plain_mu_law_and_is_decoded_once(tmp_path):
    raw, call = io.BytesIO(), np.column_stack([A[:8000], B[:8000]])
    soundfile.write(raw, call, 8000, "ULAW", format="RAW")
    data = shortened(np.frombuffer(raw.getvalue(), np.uint8).reshape(-1, 2))
    rows = "id,path,channel,start,end\n" + "".join(f"{n},call.sph,{n % 2},0.{n},1\n" for n in range(6))
    write_audio(tmp_path / "plain/call.sph", call, 8000, format="NIST", subtype="ULAW")
    write_files(tmp_path, {"plain/m.csv": rows, "m.csv": rows}).joinpath("call.sph").write_bytes(data)
    with mock.patch("desphere.transcode_bytes", wraps=desphere.transcode_bytes) as decode:
        np.testing.assert_equal(prepared(tmp_path / "m.csv"), prepared(tmp_path / "plain/m.csv"))
    assert decode.call_count == 1
    (tmp_path / "call.sph").write_bytes(data[:3000])
    with pytest.raises(UserError, match=r"ulaw,embedded-shorten-v2\.00 cannot be decoded.*sph2pipe"):
        prepared(tmp_path / "m.csv")
