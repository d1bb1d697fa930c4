"""The layouts of other toolkits and of LDC, as they are written and as people save them again."""

import logging
import re
import unicodedata

import pytest
from corpus_helpers import CALL, A, B, prepared, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import concatenate

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources import open_source
from hubert_lightning.prepare.sources.commands import read_command

BOTH = concatenate([A, B])
CLIPS = {"a.flac": A, "b.flac": B}
SAID = {"a": ("ONE TWO", "A"), "b": ("SIX", "B")}
TURNS = {"call@0.00-2.30": ("ONE TWO", "A"), "call@0.00-1.96#1": ("SIX", "B")}
ROWS = ".\na.flac\t36800\nb.flac\t31280\n"
SONG = "şarkı"
DECOMPOSED = unicodedata.normalize("NFD", SONG)

# The source to give, the files, and what must come of them.
LAYOUTS = {
    "TIMIT": ("DR1", {"DR1/FCJF0/SA1.WAV": A, "DR1/FCJF0/SA1.TXT": "0 36800 It is.\n"}, {"SA1": ("It is.", "A")}),
    "numbers that were spoken": (".", {"a.wav": A, "a.txt": "0 800 123 4567\n"}, {"a": ("0 800 123 4567", "A")}),
    "HTK labels": (".", {"a.wav": A, "a.lab": "0 9000000 IH\n9000000 23000000 T\n"}, {"a": ("IH T", "A")}),
    "WSJ": (
        ".",
        {"011C0201.WV1": A, "011C0202.WV1": B, "011C0200.DOT": "ONE TWO (011c0201)\nSIX (011c0202)\n"},
        {"011C0201": SAID["a"], "011C0202": SAID["b"]},
    ),
    "Fisher": (
        "data/trans",
        {"audio/000/call.sph": CALL, "data/trans/000/call.txt": "# call.sph\n\n0 2.3 A: ONE TWO\n\n0 1.955 B: SIX\n"},
        TURNS,
    ),
    "CALLHOME": (".", {"call.sph": CALL, "call.txt": "0.00 2.30 A: ONE\nTWO\n0.00 1.955 B1: SIX\n"}, TURNS),
    "STM": (
        "stm/all.stm",
        {
            "sph/call.sph": CALL,
            "stm/all.stm": ";; notes\ncall A ann 0 2.3 <o,f0,female> ONE TWO\ncall 2 bo 0 1.955 SIX\n"
            "call B gap 1.955 2.3 <o,,unknown> ignore_time_segment_in_scoring\n",
        },
        TURNS,
    ),
    "STM counted from 0": (
        ".",
        {"call.sph": CALL, "call.stm": "call 0 ann 0 2.3 ONE TWO\ncall 1 bo 0 1.955 SIX\n"},
        TURNS,
    ),
    "one file with its turns": (
        "call.sph",
        {"call.sph": CALL, "b.wav": B, "call.txt": "0 2.3 A: ONE TWO\n0 1.955 B: SIX\n"},
        TURNS,
    ),
    "Audacity": (".", {"a.wav": A, "a.txt": "0.10\t0.61\tONE\n0.55\t0.90\tTWO\n"}, {"a": SAID["a"]}),
    "GigaSpeech": (
        "m.csv",
        {"long.flac": BOTH, "m.csv": "id,audio_path,begin_time,end_time,text\nb,long.flac,2.3,4.255,SIX\n"},
        {"b": SAID["b"]},
    ),
    "onsets and offsets": (
        "m.csv",
        {"long.flac": BOTH, "m.csv": "id,path,onset,offset,text\na,long.flac,0,2.3,ONE TWO\n"},
        {"a": SAID["a"]},
    ),
    "a translation in the last column": (
        "transcript.txt",
        {"1/a.wav": A, "transcript.txt": "1/a.wav|하나 둘 셋 넷|하나 둘 셋 넷|2.3|One, two, three.\n"},
        {"a": ("하나 둘 셋 넷", "A")},
    ),
    "TDF": (
        ".",
        {
            "call.sph": CALL,
            "call.tdf": "file;unicode\tchannel;int\tstart;float\tend;float\n;;MM sectionTypes\t[None]\n"
            "call.sph\t0\t0.0\t2.3\tann\tfemale\tnative\tONE TWO\t0\ncall.sph\t1\t0\t1.955\tbo\tmale\tnative\tSIX\t0\n",
        },
        TURNS,
    ),
    "Switchboard": (
        "ms98",
        {
            "data/sw02001.sph": CALL,
            "ms98/sw2001B-ms98-a-trans.text": "sw2001B-ms98-a-0001 0 1.955 SIX\nsw2001B-ms98-a-0002 2 2.3 [silence]\n",
        },
        {"sw02001@0.00-1.96#1": SAID["b"]},
    ),
    "two speakers in one channel": (
        ".",
        {"talk.wav": BOTH, "talk.txt": "0 2.3 A: ONE TWO\n2.3 4.255 B: SIX\n"},
        {"talk@0.00-2.30": SAID["a"], "talk@2.30-4.25": SAID["b"]},
    ),
    "channels in a table": (
        "m.csv",
        {
            "call.flac": CALL,
            "m.csv": "path,channel,start,end,text\ncall.flac,0,0,2.3,ONE TWO\ncall.flac,B,0,1.955,SIX\n",
        },
        TURNS,
    ),
    "channels in JSON": (
        "m.jsonl",
        {
            "call.flac": CALL,
            "m.jsonl": '{"id": "a", "wav": "call.flac", "recording_id": "call", "channel": 0, "text": "ONE TWO"}\n'
            '{"id": "b", "audio_filepath": "call.flac", "channel": [1], "duration": 1.955, "text": "SIX"}\n',
        },
        SAID,
    ),
    "NeMo": (
        "lists/m.json",
        {
            "long.flac": BOTH,
            "lists/m.json": '{"audio_filepath": "long.flac", "duration": 23e-1, "text": "ONE TWO"}\n'
            '{"audio_filepath": "long.flac", "offset": 2.3, "duration": 1.955, "text": "SIX"}\n',
        },
        {"long": SAID["a"], "long@2.30-4.25": SAID["b"]},
    ),
    "durations that only round": (
        "m.csv",
        CLIPS | {"m.csv": "path,duration,text\na.flac,2.0,ONE TWO\nb.flac,1.9,SIX\n"},
        SAID,
    ),
    "SpeechBrain": (
        "save/train.csv",
        {
            "long.flac": BOTH,
            "save/train.csv": "ID,duration,wav,start,stop,spk_id,words\na,2.3,$data_root/long.flac,0,36800,s1,ONE TWO\n"
            "b,4.255,$data_root/long.flac,36800,68080,s2,SIX\n",
        },
        SAID,
    ),
    "SpeechBrain's names with seconds": (
        "m.csv",
        CLIPS | {"m.csv": "ID,wav,start,stop,wrd\nb,b.flac,0,2,SIX\n"},
        {"b": SAID["b"]},
    ),
    "LJSpeech": (
        "metadata.csv",
        {"wavs/LJ1.wav": A, "wavs/LJ2.wav": B, "metadata.csv": 'LJ1|"1 2|"ONE TWO\nLJ2|SIX\n'},
        {"LJ1": ('"ONE TWO', "A"), "LJ2": SAID["b"]},
    ),
    "a list with speakers": ("list.txt", CLIPS | {"list.txt": "a.flac|7|ONE TWO\nb.flac|8|SIX\n"}, SAID),
    "audiofolder": (
        ".",
        {
            "train/a.flac": A,
            "train/metadata.csv": "file_name,transcription\na.flac,ONE TWO\n",
            "test/clips/b.flac": B,
            "test/metadata.jsonl": '{"file_name": "clips/b.flac", "text": "SIX"}\n',
        },
        SAID,
    ),
    "Kaldi's pipes": (
        "data",
        {
            "a.flac": A,
            "call.sph": CALL,
            "data/wav.scp": "x flac -c -d -s a.flac |\ny /tools/sph2pipe -f wav -p -c 2 call.sph |\n",
            "data/segments": "a x 0 -1\nb y 0 1.955\n",
            "data/text": "a ONE TWO\nb SIX\n",
        },
        SAID,
    ),
    "Kaldi's channels": (
        ".",
        {
            "call.wav": CALL,
            "wav.scp": "x call.wav\ny call.wav\n",
            "reco2file_and_channel": "x call A\n",
            "segments": "a x 0 2.3\nb y 0 1.955 1\n",
            "text": "a ONE TWO\nb SIX\n",
        },
        SAID,
    ),
    "fairseq's root from above": (
        "manifests/t.tsv",
        {"audio/a.flac": A, "manifests/t.tsv": "./audio\na.flac\t36800\n", "manifests/t.WRD": "ONE TWO\n"},
        {"a": SAID["a"]},
    ),
    "fairseq's phones by name": (
        "t.phn",
        CLIPS | {"t.tsv": ROWS, "t.wrd": "X\nY\n", "t.phn": "w ʌ n\ns ɪ k s\n"},
        {"a": ("w ʌ n", "A"), "b": ("s ɪ k s", "B")},
    ),
    "names in another form": (
        "m.csv",
        {f"{DECOMPOSED}/{DECOMPOSED}.FLAC": A, "m.csv": f"path,text\n{SONG}/{SONG}.flac,ONE TWO\n"},
        {SONG: SAID["a"]},
    ),
    "a transcript in another form": (".", {f"{DECOMPOSED}.wav": A, f"{SONG}.TXT": "ONE TWO"}, {DECOMPOSED: SAID["a"]}),
}
SAVED = {
    "a byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines at the end": lambda text: text + "\n\n",
    "no last line end": str.rstrip,
}


def records(source):
    listing = open_source(source)
    return [record._replace(path=(listing.root / record.path).resolve()) for record in listing.records]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_audio_and_text_however_it_is_saved(tmp_path, layout):
    source, files, expected = LAYOUTS[layout]
    write_files(tmp_path, files)
    assert prepared(tmp_path / source) == expected
    clean = records(tmp_path / source)
    for save in SAVED.values():
        write_files(tmp_path, {name: save(text) for name, text in files.items() if isinstance(text, str)})
        assert records(tmp_path / source) == clean


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Clips of spring\n\n"])
@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "a~One two~ONE TWO\nb~Six~SIX\n"),
        ("metadata.csv", "File_Name~TRANSCRIPTION\nwavs/a.wav~ONE TWO\nwavs/b.wav~SIX\n"),
        ("t.csv", "id~Duration~WAV~Start~Stop~wrd\na~2.3~wavs/a.wav~0~36800~ONE TWO\nb~2~wavs/b.wav~0~0~SIX\n"),
        ("t.TSV", "wavs~\na.wav~36800\nb.wav~31280\n"),
    ],
)
def test_separators_titles_and_case_do_not_matter(tmp_path, name, table, title, delimiter):
    write_files(tmp_path, {"wavs/a.wav": A, "wavs/b.wav": B, "t.wrd": "ONE TWO\nSIX\n"})
    write_files(tmp_path, {name: title + table.replace("~", delimiter)})
    found = [(each.path.name, each.text, each.start or 0, each.end or 2.3) for each in records(tmp_path / name)]
    assert found == [("a.wav", "ONE TWO", 0, 2.3), ("b.wav", "SIX", 0, 2.3)]


@pytest.mark.parametrize(
    ("suffix", "line", "text"),
    [
        ("ltr", "IH T IH Z", "IH T IH Z"),
        ("ltr", "IH T | IH Z |", "IH T IH Z"),
        ("ltr", "ɪ t ɪ z", "ɪ t ɪ z"),
        ("ltr", "I T | <unk> | I S |", "IT <unk> IS"),
        ("ltr", "你 好", "你好"),
        ("phn", "<SIL> IH T", "<SIL> IH T"),
        ("bpe", "▁TERR IBLE ▁YET", "TERRIBLE YET"),
        ("bpe", "TERR@@ IBLE YET", "TERRIBLE YET"),
    ],
)
def test_fairseq_labels_are_spelt_by_their_kind(tmp_path, suffix, line, text):
    write_files(tmp_path, {"t.tsv": ".\na.flac\t36800\n", f"t.{suffix}": line})
    assert [record.text for record in records(tmp_path / "t.tsv")] == [text]


@pytest.mark.parametrize(
    ("command", "path", "channels"),
    [
        ("flac -cds a.flac |", "a.flac", ()),
        ("sox 'my talk.mp3' -t wav -r 16k -b 16 -c 1 - |", "my talk.mp3", ()),
        ("sox a.wav -t wav - remix 2 rate 16000 |", "a.wav", (1,)),
        ("sph2pipe -f wav -p -c 1 a.sph | sox -R -t wav - -r 16000 -t wav - |", "a.sph", (0,)),
        ("ffmpeg -v 8 -i a.m4a -f wav -acodec pcm_s16le -ar 16000 -ac 1 pipe:1 2>/dev/null |", "a.m4a", ()),
        ("ffmpeg -i a.mp4 -map_channel 0.0.1 -f wav - |", "a.mp4", (1,)),
        ('ffmpeg -i "a.mp4" -af "pan=mono|c0=FR" -f wav -|', "a.mp4", (1,)),
        ("cat a.wav |", "a.wav", ()),
    ],
)
def test_a_command_that_only_decodes_names_a_file_and_its_channel(command, path, channels):
    assert read_command(command) == (path, channels)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sox a.wav -t wav - speed 0.9 |", "speed 0.9"),
        ("sox -v 0.5 a.wav -t wav - |", "-v 0.5"),
        ("sox -r 8000 a.wav -t wav - |", "-r before the input"),
        ("sox a.wav b.wav -t wav - |", "one file"),
        ("flac -cd --skip=80 a.flac |", "--skip=80"),
        ("sph2pipe -t 1:2 a.sph |", "-t 1:2"),
        ("ffmpeg -ss 3 -i a.mp3 -f wav - |", "-ss 3"),
        ("ffmpeg -i a.mp3 -af atempo=2 -f wav - |", "atempo"),
        ("cat a.wav | wav-reverberate - - |", "wav-reverberate"),
        ("flac -cd $(touch ran) |", "shell"),
        ("cat a.wav; touch ran |", "shell"),
    ],
)
def test_any_other_command_is_refused_with_its_cause(tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(write_files(tmp_path, {"wav.scp": f"a {command}\n"}))
    with pytest.raises(UserError, match=f"{re.escape(cause)}.*never run"):
        open_source(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["wav.scp"]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    program=st.sampled_from(["sox", "flac", "ffmpeg", "sph2pipe", "cat", ""]),
    words=st.lists(st.sampled_from(["a.wav", "-", "|", "-i", "-c", "2", "-t", "wav", "remix", "0", "'", "-af", "''"])),
)
def test_no_command_is_misread_as_another_file_or_crashes(program, words):
    try:
        path, channels = read_command(" ".join([program, *words]))
    except ValueError as error:
        assert str(error).startswith("it")
    else:
        assert path in words and path != "-" and set(channels) <= {1}


def test_a_root_may_start_from_the_working_directory(tmp_path, monkeypatch):
    write_files(tmp_path, {"work/audio/a.flac": A, "lists/t.tsv": "./audio\na.flac\t36800\n"})
    monkeypatch.chdir(tmp_path / "work")
    assert prepared(tmp_path / "lists/t.tsv") == {"a": (None, "A")}


@pytest.mark.parametrize(
    ("source", "files", "named"),
    [
        (".", {"a.txt": "ONE", "a.lab": "TWO", "txt/b.txt": "SIX", "a.srt": ""}, ["a.lab", "txt/b.txt", "a.srt"]),
        (".", {"metadata.csv": "speaker,age\nann,3\n", "cuts.jsonl": ""}, ["metadata.csv", "cuts.jsonl"]),
        ("m.jsonl", {"m.jsonl": '{"path": "a.flac"}\n{"path": "b.flac", "gain": 2}'}, ["gain"]),
        ("t.tsv", {"t.tsv": ROWS, "t.wrd": "X\nY\n", "t.phn": "X\nY\n"}, ["t.phn"]),
        (".", {"wav.scp": "a a.flac\n", "text.norm": "a X"}, ["text.norm"]),
    ],
)
def test_what_is_not_read_is_named(tmp_path, caplog, source, files, named):
    caplog.set_level(logging.INFO)
    records(write_files(tmp_path, CLIPS | files) / source)
    assert all(name in caplog.text for name in named) and "a.txt" not in caplog.text


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("m.csv", "path,channel\na.flac,agent\n", "line 2 has the channel 'agent'"),
        ("m.csv", "path,channel\na.flac,1\n", r"no such channel \(it has 1, counted from 0"),
        ("m.csv", "ID,duration,wav,start,stop\na,2.3,a.flac,0,2300\n", "line 2 .* milliseconds"),
        ("m.stm", "a 1 ann 0 1 ONE\na 1 ann 1\n", "line 2 is not a turn"),
        ("m.jsonl.gz", "{}", "not a whole gzip file"),
        ("m.parquet", "version https://git-lfs", "git lfs pull"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(tmp_path, source, text, message):
    with pytest.raises(UserError, match=message):
        prepared(write_files(tmp_path, CLIPS | {source: text}) / source)


def test_no_row_is_read_from_another_copy_or_channel_or_twice(tmp_path):
    rows = "path\n" + "".join(f"wavs/{name}.wav\n" for name in "abc")
    clean = {f"wavs/{name}.wav": A for name in "abc"}
    write_files(tmp_path, clean | {"noisy/wavs/a.wav": B, "noisy/wavs/b.wav": B, "noisy/m.csv": rows})
    assert open_source(tmp_path / "noisy/m.csv").root == tmp_path / "noisy"

    command = "call ffmpeg -i call.wav -ac 1 -f wav - |\n"
    write_files(tmp_path / "kaldi", {"call.wav": CALL, "wav.scp": command, "reco2file_and_channel": "call call A\n"})
    assert [record.channels for record in open_source(tmp_path / "kaldi").records] == [()]

    write_files(tmp_path / "own", {"a.wav": A, "metadata.csv": f"{tmp_path}/own/a.wav|ONE TWO\n"})
    assert [record.text for record in open_source(tmp_path / "own").records] == ["ONE TWO"]

    write_files(tmp_path, {"times.csv": "path,seg_start,end\nwavs/a.wav,1,2\n"})
    with pytest.raises(UserError, match="seg_start"):
        list(open_source(tmp_path / "times.csv").records)
