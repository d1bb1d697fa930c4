"""The data pipelines, on miniatures of the real layouts served from loopback."""

import gzip
import hashlib
import importlib
import io
import itertools
import json
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from corpus_helpers import by_id, chirp, write_audio, write_files
from hypothesis import given
from hypothesis import strategies as st
from video_helpers import numbers_in, videos, write_numbered

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError

PIPELINES = Path(__file__).parents[2] / "data_pipelines"


class Handler(BaseHTTPRequestHandler):
    """Drops each file's first connection halfway."""

    def do_GET(self):
        if self.path.startswith("/api/"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[self.path[1:]])
            return
        data, start = self.server.files[self.path[1:]], int(self.headers["Range"][6:-1])
        dropped = any(path == self.path for path, _ in self.server.requests)
        self.server.requests.append((self.path, start))
        body = data[start:] if self.server.ranges else data
        self.send_response(416 if not body else 206 if self.server.ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if dropped else body[: len(body) // 2])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.syspath_prepend(PIPELINES)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("steps.FIRST_PAUSE_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.ranges = {}, [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def publish(server, name, folder, top):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w" if name.endswith(".tar") else "w:gz") as tar:
        tar.add(folder / top, top)
    server.files[name] = buffer.getvalue()
    return hashlib.md5(buffer.getvalue()).hexdigest()


def write_chapter(folder, speaker):
    write_audio(folder / f"{speaker}/5/{speaker}-5-0000.flac")
    (folder / f"{speaker}/5/{speaker}-5.trans.txt").write_text(f"{speaker}-5-0000 HELLO\n")


@pytest.mark.parametrize("ranges", [True, False])
def test_downloads_resume_and_are_verified(server, tmp_path, ranges):
    download = importlib.import_module("steps").download
    data = server.files["a"] = bytes(range(200))
    server.ranges, md5 = ranges, hashlib.md5(data).hexdigest()
    download(f"{server.url}/a", tmp_path / "a", md5)
    assert (tmp_path / "a").read_bytes() == data
    assert server.requests == [("/a", 0), ("/a", 100)]
    (tmp_path / "a").rename(tmp_path / "a.part")  # stopped just before the rename
    download(f"{server.url}/a", tmp_path / "a", md5)
    with pytest.raises(UserError, match="wrong checksum"):
        download(f"{server.url}/a", tmp_path / "b", "0" * 32)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_librispeech(server, tmp_path, monkeypatch):
    pipeline = importlib.import_module("librispeech")
    for speaker, split in enumerate(pipeline.MD5):
        write_chapter(tmp_path / "LibriSpeech" / split, speaker)
        monkeypatch.setitem(pipeline.MD5, split, publish(server, f"{split}.tar.gz", tmp_path, f"LibriSpeech/{split}"))
    for _ in range(2):
        pipeline.librispeech(tmp_path / "root", mirror=server.url, workers=1)
    assert len(server.requests) == 2 * 7
    assert set(by_id(Corpus(tmp_path / "root/train-960"))) == {"0-5-0000", "1-5-0000", "2-5-0000"}
    (utterance,) = by_id(Corpus(tmp_path / "root/dev-clean")).values()
    assert utterance.metadata == {"id": "3-5-0000", "text": "HELLO", "speaker": "3", "language": "en"}


def test_librilight(server, tmp_path, monkeypatch):
    pipeline = importlib.import_module("librilight")
    for speaker, folder in enumerate(["1h/0/clean", "1h/0/other", "1h/5/clean", "9h/other"]):
        write_chapter(tmp_path / "librispeech_finetuning" / folder, speaker)
    book = write_audio(tmp_path / "small/100/a_book/chapter_01.flac", chirp(10))
    book.with_suffix(".json").write_text(
        json.dumps({"speaker": "100", "voice_activity": [[0.4, 2], [2.5, 4], [8, 10]]})
    )
    for name in "small.tar", "librispeech_finetuning.tgz":
        monkeypatch.setitem(pipeline.MD5, name, publish(server, name, tmp_path, Path(name).stem))
    pipeline.librilight(tmp_path / "root", "10min,1h,10h,unlab-600", server.url, workers=1)
    assert [Corpus(tmp_path / "root" / name).header["transcribed"] for name in ("10min", "1h", "10h")] == [2, 3, 4]
    lengths = {id_: len(item.audio) for id_, item in by_id(Corpus(tmp_path / "root/unlab-600")).items()}
    assert lengths == {"chapter_01@0.40-4.00": 57600, "chapter_01@8.00-10.00": 32000}


def test_common_voice_from_the_command_line(tmp_path):
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\tdown_votes\tage\tgender\taccents\tlocale\tsegment\n"
    for locale in "cy", "de":
        write_audio(tmp_path / f"cv/{locale}/clips/common_voice_{locale}_1.mp3", rate=48000)
        row = f'abc\tcommon_voice_{locale}_1.mp3\tf00\t"Ja, gut.\t2\t0\t\t\t\t{locale}\t\n'
        (tmp_path / f"cv/{locale}/train.tsv").write_text(header + row)
    command = [sys.executable, PIPELINES / "common_voice.py", tmp_path / "cv", tmp_path / "root", "--sets", "train"]
    corpus = Corpus(subprocess.check_output(command, text=True).strip())
    assert corpus.header["languages"] == ["cy", "de"]
    expected = {"id": "common_voice_de_1", "text": '"Ja, gut.', "speaker": "abc", "language": "de"}
    assert by_id(corpus)["common_voice_de_1"].metadata == expected


def test_grid(server, tmp_path, monkeypatch):
    pipeline, listed = importlib.import_module("grid"), []
    clip = write_numbered(tmp_path / "clip.mpg", 10, codecs=("mpeg1video", "mp2"))
    for speaker, names in {"s1": ["bbaf2n"], "s3": [f"lwbs{digit}a" for digit in "z123456789"] + ["._x"]}.items():
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in names:
                archive.write(clip, f"{speaker}/{name}.mpg")
        server.files[f"records/3625687/files/{speaker}.zip"] = buffer.getvalue()
        listed.append({"key": f"{speaker}.zip", "checksum": f"md5:{hashlib.md5(buffer.getvalue()).hexdigest()}"})
    server.files["api/records/3625687"] = json.dumps({"files": listed}).encode()
    monkeypatch.setattr(pipeline, "VALID_ONE_IN", 3)
    root = tmp_path / "root"
    for _ in range(2):
        pipeline.grid(root, speakers="s1,s3", mirror=server.url, workers=1)
        server.files.clear()
    train, valid, test = (by_id(Corpus(root / name)) for name in ("train", "valid", "test"))
    assert len(train) + len(valid) == len(train | valid) == 10
    assert (train | valid)["s3_lwbsza"].metadata["text"] == "lay white by s zero again"
    expected = {"id": "s1_bbaf2n", "text": "bin blue at f two now", "speaker": "s1", "language": "en"}
    assert [each.metadata for each in test.values()] == [expected] and Corpus(root / "test").has_video
    with pytest.raises(UserError, match="no video of 's21'"):
        pipeline.grid(root, speakers="s21", mirror=server.url)


def test_lrs3(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PIPELINES)
    pipeline = importlib.import_module("lrs3")
    monkeypatch.setattr(pipeline, "MAX_SECONDS", 1.5)
    held_out = next(talk for talk in map(str, range(999)) if pipeline.zlib.crc32(talk.encode()) % 25 == 0)
    clip = write_numbered(tmp_path / "clip.mp4", 60)
    table = "\nWORD START END ASDSCORE\nIT'S 0.1 0.4 9.1\n{LG} 0.4 0.8 3.0\nLATE 1.4 2.1 8.2\n"
    for folder in "pretrain/ted", "trainval/ted", "test/tedx", f"pretrain/{held_out}", f"trainval/{held_out}":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "00001.mp4").symlink_to(clip)
        (tmp_path / folder / "00001.txt").write_text("Text:  IT'S {LG} LATE\nConf:  4\n" + table * ("pre" in folder))
    pipeline.lrs3(tmp_path, tmp_path / "root", workers=1)
    texts = {
        name: {each["id"]: each["text"] for each in Corpus(tmp_path / "root" / name).metadata()}
        for name in pipeline.SETS
    }
    assert texts["train-30"] == {"trainval/ted/00001": "IT'S LATE"}
    pieces = {"pretrain/ted/00001@0.00": "IT'S", "pretrain/ted/00001@1.20": "LATE"}
    assert texts["train-433"] == texts["train-30"] | pieces
    assert [*texts["valid"], *texts["test"]] == [f"trainval/{held_out}/00001", "test/tedx/00001"]
    frames = videos(Corpus(tmp_path / "root/train-433"))["pretrain/ted/00001@1.20"]
    assert numbers_in(frames).tolist() == list(range(30, 57))
    with pytest.raises(UserError, match="has no pretrain"):
        pipeline.lrs3(tmp_path / "root", tmp_path / "other")


def test_lrs3_pieces_are_short_and_hold_every_word_once(monkeypatch):
    monkeypatch.syspath_prepend(PIPELINES)
    pipeline = importlib.import_module("lrs3")

    @given(st.lists(st.tuples(st.integers(0, 900), st.integers(1, 200)), min_size=1, max_size=60))
    def check(spans):
        words, now = [], 0
        for number, (pause, length) in enumerate(spans):
            words.append(pipeline.Word(number, (now + pause) / 100, (now := now + pause + length) / 100))
        pieces = list(pipeline.cut_between_words(words))
        assert [number for piece, _, _ in pieces for number in piece] == list(range(len(words)))
        for piece, start, end in pieces:
            assert start <= words[piece[0]].start < words[piece[-1]].end <= end <= start + 15.001
        assert all(one[2] <= other[1] for one, other in itertools.pairwise(pieces))

    check()


def test_mls(server, tmp_path):
    sums = ""
    for language in "polish", "italian":
        top, speaker = f"mls_{language}_opus", len(language)
        ids = [f"{speaker}_2_00000{number}" for number in range(4)]
        for id_ in ids:
            write_audio(tmp_path / top / f"train/audio/{speaker}/2/{id_}.opus", format="OGG", subtype="OPUS")
        handles = {
            f"limited_supervision/{part}/handles.txt": id_
            for part, id_ in zip(["1hr/0", "1hr/3", "9hr"], ids, strict=False)
        }
        write_files(tmp_path / top / "train", handles | {"transcripts.txt": "".join(f"{id_}\ttak sì\n" for id_ in ids)})
        sums += f"{publish(server, f'{top}.tar.gz', tmp_path, top)}  {top}.tar.gz\n"
    server.files["md5sum.txt"] = sums.encode()
    importlib.import_module("mls").mls(tmp_path / "root", "pl,it", "train,10min,1h,10h", True, server.url, workers=1)
    assert [len(Corpus(tmp_path / "root" / name)) for name in ("train", "10min", "1h", "10h")] == [8, 2, 4, 6]
    metadata = by_id(Corpus(tmp_path / "root/10min"))["7_2_000000"].metadata
    assert metadata == {"id": "7_2_000000", "text": "tak sì", "speaker": "7", "language": "it"}


def test_voxpopuli(server, tmp_path, monkeypatch):
    pipeline = importlib.import_module("voxpopuli")
    monkeypatch.setattr(pipeline, "YEARS", ["2019"])
    early, late = "20190114-0900-PLENARY", "20200914-0900-PLENARY"
    for language, session in ("de", early), ("de", late), ("original", early):
        top = f"{language}/{session[:4]}"
        write_audio(tmp_path / top / f"{session}_{language}.ogg", chirp(3))
        publish(server, f"audios/{language}_{session[:4]}.tar", tmp_path, top)
    events = [f"{early}_de", f"{late}_de", f"{early}_fr", "20190114-0900-COMMITTEE_de"]
    unlabelled = "event_id\tsegment_no\tstart\tend\n" + "".join(f"{event}\t4\t1.0\t2.5\n" for event in events)
    transcribed = "id_|session_id|speaker_id|original_text|normed_text|vad|split\n" + "".join(
        f'de_{split}|{early}|12|"Ja, ""so""."|ja so|[[0.5, 1.0], [1.25, 2.5]]|{split}\n' for split in ("dev", "invalid")
    )
    server.files["annotations/unlabelled_v2.tsv.gz"] = gzip.compress(unlabelled.encode())
    server.files["annotations/asr/asr_de.tsv.gz"] = gzip.compress(transcribed.encode())
    pipeline.voxpopuli(tmp_path / "root", "de", "unlab-10k,dev", server.url, workers=1)
    (segment,), (speech,) = (by_id(Corpus(tmp_path / "root" / name)).values() for name in ("unlab-10k", "dev"))
    assert (segment.metadata, len(segment.audio)) == ({"id": f"{early}_de_4", "language": "de"}, 24000)
    assert speech.metadata == {"id": f"{early}-de_dev", "text": "ja so", "speaker": "12", "language": "de"}
    assert len(speech.audio) == 32000
    with pytest.raises(UserError, match="transcripts only in"):
        pipeline.voxpopuli(tmp_path / "root", "da", "train", server.url)
