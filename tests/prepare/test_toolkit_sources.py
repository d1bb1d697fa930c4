import zipfile

import numpy as np
import pytest
import webdataset
from corpus_helpers import by_id, chirp, reasons, write_audio

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.errors import UserError
from hubert_lightning.prepare.prepare import prepare, survey


def test_manifest_segments_languages_and_repeated_ids(tmp_path):
    write_audio(tmp_path / "a.flac", chirp(3))
    manifest = tmp_path / "m.csv"
    manifest.write_text("path,start,end,language\na.flac,0.5,1.5,fr\na.flac,2,3.1,\na.flac,2,9,fr\n")
    corpus = prepare(manifest, tmp_path / "out", workers=1, max_reject_share=0.5)
    utterances = by_id(corpus)
    np.testing.assert_allclose(utterances["a@0.50-1.50"].audio, chirp(3)[8000:24000], atol=1e-4)
    np.testing.assert_allclose(utterances["a@2.00-3.10"].audio, chirp(3)[32000:], atol=1e-4)
    assert reasons(tmp_path / "out")["a@2.00-9.00"].startswith("beyond the end")
    indexed = [corpus.header["languages"][place] for place in corpus.index["language"]]
    assert indexed == [utterance.metadata.get("language", "") for utterance in utterances.values()]
    manifest.write_text("id,path\nu,a.flac\nu,a.flac\n")
    with pytest.raises(UserError, match="'u' more than once"):
        survey(manifest)


def write_fairseq(folder, split, rate, first_unit=0):
    """Each line of units counts up, one step per 40 ms."""
    lengths = {"a": 16000, "b": 20123, "c": 33000}
    for name, length in lengths.items():
        write_audio(folder / f"audio/{name}.wav", chirp(length / 16000))
    (folder / f"{split}.tsv").write_text(f"{folder}/audio\n" + "".join(f"{n}.wav\t{x}\n" for n, x in lengths.items()))
    lines = [first_unit + np.arange((x - 400) * rate // 16000 + 1) * 25 // rate for x in lengths.values()]
    (folder / f"{split}.km").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return folder / f"{split}.tsv"


@pytest.mark.parametrize("rate", [25, 50, 100])
def test_fairseq_units_land_on_the_frame_grid(tmp_path, rate):
    manifest = write_fairseq(tmp_path, "train", rate)
    (tmp_path / "train.ltr").write_text("N A |\n\nG O | O N |\n")
    corpus = prepare(manifest, tmp_path / "out", workers=1)
    assert {id_: item.metadata.get("text") for id_, item in by_id(corpus).items()} == {
        "a": "NA",
        "b": None,
        "c": "GO ON",
    }
    labels = LabelSet(tmp_path / "out/labels")
    assert labels.belongs_to(corpus)
    sequences = list(labels.read(range(3)))
    assert [sequence.id for sequence in sequences] == list(by_id(corpus))
    for sequence in sequences:
        assert np.array_equal(sequence.units, np.arange({"a": 49, "b": 62, "c": 102}[sequence.id]) // 2)
    assert (labels.frame_rate, labels.counts.sum()) == (50, 49 + 62 + 102)
    assert prepare(manifest, tmp_path / "out").fingerprint == corpus.fingerprint


@pytest.mark.parametrize(("dictionary", "num_units"), [(True, 100), (False, 61)])
def test_fairseq_splits_share_a_codebook(tmp_path, dictionary, num_units):
    manifests = write_fairseq(tmp_path, "train", 50, first_unit=10), write_fairseq(tmp_path, "valid", 50)
    if dictionary:
        (tmp_path / "dict.km.txt").write_text("".join(f"{unit} 1\n" for unit in range(100)))
    for manifest in manifests:
        prepare(manifest, tmp_path / manifest.stem, workers=1)
    train, valid = LabelSet(tmp_path / "train/labels"), LabelSet(tmp_path / "valid/labels")
    assert train.codebook == valid.codebook
    assert len(train.counts) == len(valid.counts) == num_units


def test_fairseq_files_that_do_not_match_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"train\.km line \d has \d+ units .* 25, 50 or 100 Hz"):
        prepare(write_fairseq(tmp_path, "train", 75), tmp_path / "out", workers=1)
    (tmp_path / "train.wrd").write_text("ONE\nTWO\n")
    with pytest.raises(UserError, match="2 lines for the 3 rows"):
        survey(tmp_path / "train.tsv")


def test_fairseq_rows_may_point_into_a_zip(tmp_path):
    data = write_audio(tmp_path / "a.flac").read_bytes()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.flac", data)
    row = f"all.zip:{(tmp_path / 'all.zip').read_bytes().index(data)}:{len(data)}"
    (tmp_path / "train.tsv").write_text(f".\n{row}\t8000\n")
    corpus = prepare(tmp_path / "train.tsv", tmp_path / "out", workers=1)
    np.testing.assert_allclose(by_id(corpus)[row].audio, chirp(0.5), atol=1e-4)


def test_kaldi_folder(tmp_path):
    write_audio(tmp_path / "audio/one call.wav", chirp(3, 8000), 8000)
    data = tmp_path / "data/train"
    data.mkdir(parents=True)
    (data / "wav.scp").write_text("call audio/one call.wav\n")
    (data / "segments").write_text("007 call 0 1.25\n008 call 2 -1\n")
    (data / "text").write_text("008 NA\n007 good  morning\n")
    (data / "utt2spk").write_text("007 ann\n008 bo\n")
    utterances = by_id(prepare(data, tmp_path / "out", workers=1))
    assert utterances["007"].metadata == {"id": "007", "text": "good  morning", "speaker": "ann"}
    assert {id_: len(utterance.audio) for id_, utterance in utterances.items()} == {"007": 20000, "008": 16000}
    (data / "wav.scp").write_text(f"call touch {tmp_path}/ran |\n")
    with pytest.raises(UserError, match="commands are never run"):
        prepare(data, tmp_path / "other")
    assert not (tmp_path / "ran").exists()


def test_webdataset_tars(tmp_path):
    audio = write_audio(tmp_path / "a.wav", rate=22050).read_bytes()
    (tmp_path / "in").mkdir()
    for name in "first", "second":
        with webdataset.TarWriter(str(tmp_path / f"in/{name}.tar")) as tar:
            tar.write({"__key__": "0", "wav": audio, "txt": name, "pkl": b"not a pickle"})
            tar.write({"__key__": "1", "wav": audio, "json": {"id": name, "speaker": 3, "start": 90, "path": "x"}})
    utterances = by_id(prepare(tmp_path / "in", tmp_path / "out", workers=1))
    assert set(utterances) == {"first.tar/0", "second.tar/0", "first", "second"}
    assert (utterances["second.tar/0"].metadata["text"], utterances["first"].metadata["speaker"]) == ("second", "3")
    assert {len(utterance.audio) for utterance in utterances.values()} == {8000}
    shard = tmp_path / "in/first.tar"
    data = shard.read_bytes()
    shard.write_bytes(data[: data.index(b"1.json")])
    with pytest.raises(UserError, match=r"first\.tar is not a whole tar"):
        survey(tmp_path / "in")
