"""Files, a folder, a manifest and a corpus give the same results."""

import json
import tarfile

import corpus_helpers
import numpy as np
import pyarrow
import pytest
import soundfile
import torch
from inference_helpers import save_recognizer, write_manifest, write_spoken
from pyarrow import parquet
from support import TINY_LIPS, hubert, read_audio, refusal
from video_helpers import write_video

from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.models.clip import InputSpec

SAID = {"one": "DA ON AD ND", "two": "ON ND DA AD"}
LIPS = InputSpec(25, hears=True, sees=True)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    files = [write_spoken(folder / "audio" / f"{name}.wav", text) for name, text in SAID.items()]
    for file in files:
        file.with_suffix(".txt").write_text(SAID[file.stem])
    with tarfile.open(folder / "all.tar", "w") as archive:
        for file in sorted((folder / "audio").iterdir()):
            archive.add(file, file.name)
    manifest = write_manifest(folder / "all.tsv", zip(files, SAID.values(), strict=True))
    hubert("prepare", manifest, folder / "corpus", "--workers=1")
    return files, [folder / name for name in ("audio", "all.tsv", "all.tar", "corpus")]


def test_each_kind_of_source_has_the_same_utterances(sources):
    files, others = sources
    for source in (files, *others):
        found = {each.id: each for each in Utterances(source)}
        assert {id_: each.text for id_, each in found.items()} == SAID
        for file in files:
            np.testing.assert_array_equal(found[file.stem].clip(InputSpec()).audio, read_audio(file))


def test_each_command_takes_each_kind(sources, capitals, tmp_path):
    files, others = sources
    hubert("cluster", others[-1], tmp_path / "codebook", "--features=mfcc", "--clusters=4")
    lines = hubert("units", tmp_path / "codebook", *files, "--json").out.splitlines()
    units = {row["id"]: row["units"] for row in map(json.loads, lines)}
    hubert("features", capitals, *files, "--layer=1", "--out", tmp_path / "files.npz")
    for source in others:
        assert dict(line.split("\t") for line in hubert("transcribe", capitals, source).out.splitlines()) == SAID
        lines = hubert("units", tmp_path / "codebook", source, "--json").out.splitlines()
        assert {row["id"]: row["units"] for row in map(json.loads, lines)} == units
        hubert("features", capitals, source, "--layer=1", "--out", out := tmp_path / f"{source.name}.npz")
        np.testing.assert_allclose(np.load(out)["two"], np.load(tmp_path / "files.npz")[str(files[1])], atol=1e-4)
    assert "would be named one" in refusal("features", capitals, *others[:2], "--layer=1", "--out", tmp_path / "x.npz")


def test_a_bad_row_or_source_costs_only_its_own_result(sources, capitals, tmp_path):
    rows = [("one", sources[0][0], ""), ("late", sources[0][1], 60), ("lost", "absent.wav", "")]
    manifest = write_manifest(tmp_path / "rows.tsv", rows, "id path start")
    (tmp_path / "notes.txt").write_text("Recorded in May.")
    result = hubert("transcribe", capitals, manifest, tmp_path / "notes.txt", fails=True)
    assert result.out == f"one\t{SAID['one']}\n"
    assert all(words in result.err for words in ("(late): beyond the end", "absent.wav", "notes.txt", "3 of 4"))


def test_a_corpus_with_no_video_is_refused_once_for_the_lips(sources, tmp_path):
    model, corpus = save_recognizer(tmp_path / "lips.ckpt", TINY_LIPS), sources[1][-1]
    assert len(hubert("transcribe", model, corpus).out.splitlines()) == 2
    assert hubert("transcribe", model, corpus, "--streams=lips", fails=True).err.count("has no video") == 1


def test_durations_channels_and_embedded_audio_are_read_as_prepare_stores_them(sources, capitals, tmp_path):
    one, two = sources[0]
    soundfile.write(call := tmp_path / "call.wav", np.stack([read_audio(one), read_audio(two)], 1), 16_000)
    rows = [("left", call, 0, ""), ("right", call, 1, ""), ("cut", two, "", 0.725)]
    manifest = write_manifest(tmp_path / "rows.tsv", rows, "id path channel duration")
    cells = [{"audio": {"bytes": call.read_bytes(), "path": "x.wav"}, "id": "right", "channel": 1}]
    cells.append({"audio": {"bytes": one.read_bytes(), "path": "y.wav"}, "id": "left", "channel": 0})
    parquet.write_table(pyarrow.Table.from_pylist(cells), table := tmp_path / "rows.parquet")
    for source in (manifest, table):
        heard = []
        hubert("prepare", source, corpus := tmp_path / f"{source.suffix[1:]}-corpus", "--workers=1")
        for each in (source, corpus):
            heard.append(dict(line.split("\t") for line in hubert("transcribe", capitals, each).out.splitlines()))
            hubert("features", capitals, each, "--layer=1", "--out", f"{each}.npz")
        assert heard[0] == heard[1] and (heard[0]["left"], heard[0]["right"]) == (SAID["one"], SAID["two"])
        for id_ in heard[0]:
            np.testing.assert_allclose(np.load(f"{source}.npz")[id_], np.load(f"{corpus}.npz")[id_], atol=1e-4)
    assert len(np.load(f"{manifest}.npz")["cut"]) == 36


def test_segments_of_video_are_read_as_prepare_stores_them(talking, tmp_path):
    long = write_video(tmp_path / "long.mkv", np.broadcast_to(np.arange(96, dtype=np.uint8), (75, 96, 96)))
    rows = [(talking / "valid0.mkv", 0.32, 0.8, ""), (talking / "valid1.mkv", "", "", "")]
    rows += [(talking / "valid2.mkv", "", "", 0.96), (long, "", "", 0.48)]  # only the second duration cuts
    manifest = write_manifest(tmp_path / "rows.tsv", rows, "path start end duration")
    hubert("prepare", manifest, tmp_path / "corpus", "--workers=1")
    stored = {each.id: each.clip(LIPS) for each in Utterances(tmp_path / "corpus")}
    assert len(stored) == 4 and len(stored["long"].video) == 12
    for utterance in Utterances(manifest):
        clip = utterance.clip(LIPS)
        torch.testing.assert_close(clip.audio, stored[utterance.id].audio, atol=1e-4, rtol=0)
        assert (clip.video.float() - stored[utterance.id].video).abs().mean() < 4  # the corpus holds JPEGs


def test_a_named_file_keeps_all_its_turns_and_its_neighbour_its_text(tmp_path):
    turns = "call A ann 0 2.3 ONE TWO\ncall B bo 0 1.955 SIX\n"
    corpus_helpers.write_files(tmp_path, {"call.wav": corpus_helpers.CALL, "call.stm": turns, "z.txt": "TEN"})
    corpus_helpers.write_files(tmp_path, {"z.wav": corpus_helpers.A})
    assert [each.text for each in Utterances([tmp_path / "call.wav", tmp_path / "z.wav"])] == ["ONE TWO", "SIX", "TEN"]
    hubert("ngram", tmp_path / "call.stm", tmp_path / "lm.arpa")
    assert "SIX" in (tmp_path / "lm.arpa").read_text() and "ann" not in (tmp_path / "lm.arpa").read_text()
