"""What the real lhotse and `datasets` packages write."""

import json
from unittest import mock

import datasets
import lhotse
import numpy as np
import pyarrow
import pytest
from corpus_helpers import CALL, A, B, by_id, chirp, contents, prepared, reasons, write_audio, write_files
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from pyarrow import parquet

from hubert_lightning.corpus.writer import Part
from hubert_lightning.errors import UserError
from hubert_lightning.media.parquet import _RowGroup
from hubert_lightning.prepare.overlap import overlap
from hubert_lightning.prepare.prepare import prepare, survey

SAID = {"a": ("ONE", "A"), "b": ("SIX", "B")}


@pytest.fixture
def manifests(tmp_path):
    write_files(tmp_path, {"call.flac": CALL, "long.wav": np.concatenate([A, B])})
    recordings = RecordingSet.from_recordings(
        Recording.from_file(tmp_path / name) for name in ("call.flac", "long.wav")
    )
    supervisions = SupervisionSet.from_segments(
        [
            SupervisionSegment("left", "call", 0, 2.3, 0, "ONE", "English", "ann"),
            SupervisionSegment("right", "call", 0, 1.955, 1, "SIX", "English", "bo"),
            SupervisionSegment("first", "long", 0, 2.3, 0, "ONE"),
            SupervisionSegment("second", "long", 2.3, 1.955, 0, "SIX"),
        ]
    )
    return recordings, supervisions


@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl", "json"])
def test_supervisions_become_utterances_with_or_without_cuts(tmp_path, manifests, suffix):
    recordings, supervisions = manifests
    expected = {"left": SAID["a"], "right": SAID["b"], "first": SAID["a"], "second": SAID["b"]}
    (folder := tmp_path / "manifests").mkdir()
    recordings.to_file(folder / f"x_recordings_train.{suffix}")
    assert set(prepared(folder)) == {"call", "long"}
    supervisions.to_file(folder / f"x_supervisions_train.{suffix}")
    assert prepared(folder) == prepared(folder / f"x_supervisions_train.{suffix}") == expected
    cuts = CutSet.from_manifests(recordings, supervisions)
    for made in (
        cuts,
        cuts.trim_to_supervisions(keep_overlapping=False),
        cuts.trim_to_supervisions(keep_all_channels=True),
    ):
        made.to_file(tmp_path / f"cuts.{suffix}")
        assert prepared(tmp_path / f"cuts.{suffix}") == expected


def test_cuts_hold_what_lhotse_loads_and_never_a_transcript_of_more(tmp_path, manifests, caplog):
    cuts = (
        CutSet.from_manifests(*manifests).trim_to_supervisions(keep_overlapping=False).cut_into_windows(1.5).to_eager()
    )
    cuts.to_file(tmp_path / "cuts.jsonl.gz")
    found = prepared(tmp_path / "cuts.jsonl.gz")
    assert set(found) == set(cuts.ids) and "hold only part of a supervision" in caplog.text
    for cut in cuts:
        assert found[cut.id][0] is None and np.array_equal(found[cut.id][1], cut.load_audio()[0])


def test_recordings_of_several_files_and_of_commands(tmp_path):
    write_files(tmp_path, {"a.wav": A, "call.sph": CALL})
    sources = [
        lhotse.AudioSource("file", [3], "a.wav"),
        lhotse.AudioSource("command", [5], "sph2pipe -f wav -p -c 2 call.sph"),
    ]
    recording = Recording("r", sources, 16000, len(A), 2.3)
    cuts = [lhotse.MonoCut("a", 0, 2.3, 3, recording=recording), lhotse.MonoCut("b", 0, 1.955, 5, recording=recording)]
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    assert prepared(tmp_path / "cuts.jsonl") == {"a": (None, "A"), "b": (None, "B")}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cut: cut.perturb_speed(0.9), "the transform Speed"),
        (lambda cut: cut.pad(9), "is a MixedCut"),
    ],
)
def test_cuts_that_lhotse_would_compute_are_refused(tmp_path, manifests, change, cause):
    CutSet.from_cuts([change(manifests[0]["long"].to_cut())]).to_file(tmp_path / "cuts.jsonl")
    with pytest.raises(UserError, match=cause):
        survey(tmp_path / "cuts.jsonl")


def test_a_faulty_line_of_cuts_is_named(tmp_path, manifests):
    cut = manifests[0]["long"].to_cut().to_dict()
    (tmp_path / "cuts.jsonl").write_text(f"{json.dumps(cut)}\n\n{json.dumps(cut | {'start': 'soon'})}\n")
    with pytest.raises(UserError, match=r"line 3 .*\$\.start"):
        survey(tmp_path / "cuts.jsonl")


def dataset(folder, embedded=(True, True), **columns):
    files = [write_files(folder, {name: audio}) / name for name, audio in (("a.flac", A), ("b.wav", B))]
    audio = [
        {"bytes": file.read_bytes(), "path": file.name} if inside else {"bytes": None, "path": str(file)}
        for file, inside in zip(files, embedded, strict=True)
    ]
    return datasets.Dataset.from_dict({"audio": audio, **columns}).cast_column("audio", datasets.Audio(decode=False))


@pytest.mark.parametrize("embedded", [(True, True), (True, False), (False, False)])
def test_datasets_as_parquet_and_as_saved(tmp_path, embedded):
    made = dataset(tmp_path / "files", embedded, sentence=["ONE", "SIX"])
    made.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    made.save_to_disk(tmp_path / "saved")
    assert prepared(tmp_path / "hub") == prepared(tmp_path / "saved") == SAID


def test_columns_of_datasets(tmp_path, caplog):
    columns = {"id": [7, 7], "normalized_text": ["ONE", None], "language": [1, 0], "speaker_id": [3, 4]}
    made = dataset(tmp_path, **columns, begin_time=[90.0, 95.0], channel=[1, 1])
    made.cast_column("language", datasets.ClassLabel(names=["en", "de"])).to_parquet(tmp_path / "x.parquet")
    with caplog.at_level("INFO"):
        found = by_id(prepare(tmp_path / "x.parquet", tmp_path / "out", workers=1))
    assert found["x.parquet/0"].metadata == {"id": "x.parquet/0", "text": "ONE", "speaker": "3", "language": "de"}
    assert np.array_equal(found["x.parquet/1"].audio, B) and "not read: begin_time" in caplog.text


def test_a_pattern_picks_a_split(tmp_path, caplog):
    made = dataset(tmp_path / "files", text=["ONE", "SIX"])
    for row, split in enumerate(["train", "test"]):
        made.select([row]).to_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet")
    assert prepared(tmp_path / "data/train-*.parquet") == {"a": SAID["a"]} and not caplog.text
    assert prepared(tmp_path / "data") == SAID and "holds test and train" in caplog.text


def test_an_audiofolder_with_its_metadata_in_parquet(tmp_path):
    write_files(tmp_path, {"a.flac": A, "b.flac": B})
    table = datasets.Dataset.from_dict({"file_name": ["a.flac", "b.flac"], "text": ["ONE", "SIX"]})
    table.to_parquet(tmp_path / "metadata.parquet")
    assert prepared(tmp_path) == SAID


def write_rows(path, numbers, **options):
    clips = {n: write_audio(path.with_name("clip.wav"), chirp(4, pitch=200 + n)).read_bytes() for n in numbers}
    rows = [{"audio": {"bytes": clip, "path": f"{n}.wav"}} for n, clip in clips.items()]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=10, **options)
    return path


def test_row_groups_are_read_forwards_and_continue_to_the_same_shards(tmp_path):
    source = write_rows(tmp_path / "x.parquet", range(60), write_statistics=False)
    prepare(source, tmp_path / "parts", workers=1, part=Part(1, 3))
    prepare(source, tmp_path / "parts", workers=1)
    with mock.patch.object(_RowGroup, "_rewind", autospec=True, side_effect=_RowGroup._rewind) as opened:
        corpus = prepare(source, tmp_path / "whole", workers=1)
    assert len(corpus.shards) == 3 and opened.call_count <= 4 + 6  # a few to size it up, and then each once
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    for id_, utterance in by_id(corpus).items():
        np.testing.assert_allclose(utterance.audio, chirp(4, pitch=200 + int(id_)), atol=1e-4)


def test_validation_audio_is_found_in_parquet_and_damage_is_listed(tmp_path):
    train, valid = write_rows(tmp_path / "t.parquet", range(20)), write_rows(tmp_path / "v.parquet", [13, 77, 2])
    assert overlap(survey(train).catalog, survey(valid).catalog) == {2, 13}
    chunk = parquet.read_metadata(train).row_group(1).column(0)
    with train.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * 64)
    assert len(prepare(train, tmp_path / "out", workers=1, max_reject_share=0.6)) == 10
    assert reasons(tmp_path / "out")["13"].startswith("unreadable (row group 1")
