import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import webdataset
from corpus_helpers import by_id, chirp, contents, reasons, write_audio
from support import hubert

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.summary import describe
from hubert_lightning.corpus.writer import Part
from hubert_lightning.errors import UserError
from hubert_lightning.prepare.catalog import open_catalog
from hubert_lightning.prepare.prepare import prepare, survey


def stored(folder):
    """All but the note of where the source's files lay."""
    return {name: data for name, data in contents(folder).items() if name != "sources.safetensors"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Five minutes in LibriSpeech's layout."""
    folder = tmp_path_factory.mktemp("source")
    for speaker in range(1, 5):
        ids = [f"{speaker}-7-{number:04d}" for number in range(15)]
        for number, id_ in enumerate(ids):
            write_audio(folder / f"{speaker}/7/{id_}.flac", chirp(5, pitch=100 * speaker + number))
        (folder / f"{speaker}/7/{speaker}-7.trans.txt").write_text("".join(f"{id_} SAY {id_}\n" for id_ in ids))
    return folder


@pytest.fixture(scope="module")
def prepared(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return folder, prepare(source, folder, workers=1)


def test_stock_webdataset_reads_the_copied_flac_with_speakers_mixed(source, prepared):
    shards = sorted(prepared[0].glob("*.tar"))
    assert len(shards) == 3
    ids = []
    for shard in shards:
        samples = list(webdataset.WebDataset(str(shard), shardshuffle=False))
        facts = [json.loads(sample["json"]) for sample in samples]
        assert len({fact["speaker"] for fact in facts}) == 4
        for sample, fact in zip(samples, facts, strict=True):
            assert fact["text"] == f"SAY {fact['id']}"
            assert sample["flac"] == (source / f"{fact['speaker']}/7/{fact['id']}.flac").read_bytes()
            ids.append(fact["id"])
    assert sorted(ids) == sorted(path.stem for path in source.rglob("*.flac"))


def test_survey_and_description(source, prepared):
    assert (survey(source).utterances, survey(source).seconds) == (60, pytest.approx(300))
    facts = json.loads(json.dumps(describe(prepared[1])))
    assert [facts[name] for name in ("utterances", "seconds", "speakers", "transcribed")] == [60, 300, 4, 60]
    assert facts["languages"] == {"unknown": pytest.approx(300 / 3600)}
    assert facts["length_histogram"]["4-8 s"] == sum(facts["length_histogram"].values()) == 60


def test_workers_parts_and_moving_the_source_give_the_same_bytes(source, prepared, tmp_path):
    moved = shutil.copytree(source, tmp_path / "moved # here")
    prepare(moved, tmp_path / "workers", workers=2)
    assert prepare(source, tmp_path / "parts", workers=1, part=Part(1, 2)) is None
    assert [path.name for path in (tmp_path / "parts").glob("*.tar")] == ["shard-000001.tar"]
    written = (tmp_path / "parts/shard-000001.tar").stat().st_ino
    prepare(moved, tmp_path / "parts", workers=1)
    assert (tmp_path / "parts/shard-000001.tar").stat().st_ino == written
    assert stored(tmp_path / "workers") == stored(tmp_path / "parts") == stored(prepared[0])


def test_a_killed_run_leaves_no_worker_and_resumes(source, prepared, tmp_path):
    code = "import sys; from hubert_lightning.prepare.prepare import prepare; prepare(sys.argv[1], sys.argv[2], 2)"
    process = subprocess.Popen([sys.executable, "-c", code, source, tmp_path], stderr=subprocess.PIPE)
    while process.poll() is None and not any(tmp_path.glob("*shard*")):
        time.sleep(0.001)
    process.kill()
    process.communicate(timeout=20)  # the pipe closes only when every worker has gone
    prepare(source, tmp_path, workers=1)
    assert contents(tmp_path) == contents(prepared[0])


def test_importing_needs_no_torch():
    modules = ", ".join(
        f"hubert_lightning.{name}" for name in ("prepare.prepare", "corpus.summary", "prepare.synthetic.speech")
    )
    code = f"import sys, {modules}; print({{'torch', 'webdataset', 'av'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_changed_setting_or_source_is_refused(source, prepared, tmp_path):
    assert prepare(source, prepared[0]).fingerprint == prepared[1].fingerprint
    with pytest.raises(UserError, match=r"max_seconds=40.0 \(now 20"):
        prepare(source, prepared[0], max_seconds=20)
    changed = shutil.copytree(source, tmp_path / "changed")
    write_audio(changed / "1/7/1-7-0000.flac")
    with pytest.raises(UserError, match=r"source\.fingerprint"):
        prepare(changed, prepared[0])


@pytest.mark.parametrize(("hours", "fewest", "most"), [(4, 16, 32), (60_000, 10_000, 30_000)])
def test_number_of_shards(source, hours, fewest, most):
    with open_catalog(source) as catalog:
        catalog.seconds, catalog._order = hours * 3600, range(hours * 250)
        assert fewest <= catalog.num_shards <= most


def test_awkward_names_keep_their_ids_and_litter_is_ignored(tmp_path):
    folder = tmp_path / "in"
    for name in "rec.001.wav", "rec.002.WAV", "a/x.wav", "b/x.wav", "b/x.flac", "# c/речь.wav", "007.wav":
        write_audio(folder / name)
    write_audio(folder / os.fsdecode(b"caf\xe9.wav"))
    (folder / "._007.wav").write_bytes(b"\0\5\26\7")
    (folder / "007.txt").write_bytes(b"\xef\xbb\xbfNA\r\n")
    (folder / "a/loop").symlink_to(folder)
    corpus = prepare(folder, folder / "corpus", workers=1, language="en")
    utterances = by_id(corpus)
    assert set(utterances) == {"rec.001", "rec.002", "a/x.wav", "b/x.wav", "b/x.flac", "речь", "007", "caf\udce9"}
    assert utterances["007"].metadata == {"id": "007", "text": "NA", "language": "en"}
    assert (corpus.header["rejects"], corpus.header["languages"]) == (0, ["en"])


def test_rejects_are_listed_and_too_many_fail(tmp_path):
    folder = tmp_path / "in"
    good = write_audio(folder / "good.flac", chirp(3)).read_bytes()
    (folder / "cut.flac").write_bytes(good[: len(good) // 2])
    (folder / "nothing.wav").touch()
    (folder / "page.mp3").write_text("<html>Not found</html>")
    write_audio(folder / "silent.wav", np.zeros(0))
    write_audio(folder / "nan.wav", np.append(chirp(1), np.nan), subtype="FLOAT")
    write_audio(folder / "click.wav", np.zeros(399))
    with pytest.raises(UserError, match=r"6 of 7 files.*rejects\.tsv.*max-reject-share"):
        prepare(folder, tmp_path / "out", workers=1)
    assert not (tmp_path / "out/corpus.json").exists()
    corpus = prepare(folder, tmp_path / "out", workers=1, max_reject_share=0.8)
    assert (list(by_id(corpus)), corpus.header["rejects"]) == (["good"], 6)
    assert {id_: reason.partition(" (")[0] for id_, reason in reasons(tmp_path / "out").items()} == {
        "cut": "truncated or damaged",
        "nothing": "empty",
        "page": "unreadable",
        "silent": "empty",
        "nan": "non-finite",
        "click": "too short",
    }


@pytest.mark.parametrize("header_is_readable", [True, False])
def test_the_reject_limit_counts_hours_as_well_as_files(tmp_path, header_is_readable):
    for number in range(20):
        write_audio(tmp_path / f"in/{number}.flac", chirp(0.5))
    talk = write_audio(tmp_path / "in/talk.flac", np.tile(chirp(0.5), 180)).read_bytes()
    (tmp_path / "in/talk.flac").write_bytes(talk[:-3000] if header_is_readable else bytes(len(talk)))
    with pytest.raises(UserError, match=r"1 of 21 files, with about (8\d|9\d)% of the audio") as refused:
        prepare(tmp_path / "in", tmp_path / "out", workers=1)
    advice = str(refused.value).split()[-1].removesuffix(".")
    assert hubert("prepare", tmp_path / "in", tmp_path / "out", advice, "--json").json["utterances"] == 20


@pytest.mark.parametrize(
    ("name", "rate"), [("book.flac", 1000), ("book.wav", 4000)]
)  # the larger is shared in sections
def test_a_transcribed_recording_that_is_too_long_is_cut_like_any_other(tmp_path, name, rate):
    write_audio(tmp_path / "in" / name, np.zeros(601 * rate), rate)
    write_audio(tmp_path / "in/clip.wav")
    for id_ in ("book", "clip"):
        (tmp_path / f"in/{id_}.txt").write_text("ONE TRANSCRIPT")
    result = hubert("prepare", tmp_path / "in", tmp_path / "out", "--workers=1", "--json")
    assert "such as book" in result.err and "transcripts are not used" in result.err
    assert [result.json[key] for key in ("seconds", "rejects", "transcribed")] == [601.5, 0, 1]
    corpus = Corpus(tmp_path / "out")
    assert [entry["id"] for entry in corpus.metadata() if "text" in entry] == ["clip"]
    assert corpus.num_samples.max() <= 40 * 16000


@pytest.mark.parametrize(("seconds", "num_shards"), [(100, 1), (400, 3)])
def test_long_recordings_are_cut_in_pauses_and_lose_no_sample(tmp_path, seconds, num_shards):
    audio = np.random.default_rng(0).integers(-8000, 8000, seconds * 16000, dtype=np.int16)
    audio[np.arange(len(audio)) % (7 * 16000) < 8000] //= 100  # half a second's pause every 7 s
    write_audio(tmp_path / "in/talk.wav", audio)
    (tmp_path / "in/talk.txt").write_text("ONE TRANSCRIPT")
    assert len(prepare(tmp_path / "in", tmp_path / "whole", workers=1)) == 1
    corpus = prepare(tmp_path / "in", tmp_path / "out", workers=1, transcripts=False)
    pieces = {float(id_.removeprefix("talk@")): piece.audio for id_, piece in by_id(corpus).items()}
    assert len(corpus.shards) == num_shards
    assert all(start % 7 < 0.5 for start in pieces)
    assert corpus.num_samples.max() <= 40 * 16000
    assert np.array_equal(np.concatenate([pieces[start] for start in sorted(pieces)]) * 32768, audio)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent", None, "does not exist"),
        ("", None, "holds no audio"),
        ("list.xlsx", "PK", "not a kind of source"),
        ("list.csv", "path\ngone.wav\n", r"1 of the 1 files .* are missing, such as .*gone\.wav"),
        ("x.wav", "not audio", r"x\.wav: unreadable"),
    ],
)
def test_bad_sources_are_refused_before_anything_is_written(tmp_path, name, text, message):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        survey(tmp_path / name)
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()
