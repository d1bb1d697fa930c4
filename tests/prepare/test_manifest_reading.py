import csv
import errno
import io
import os
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources import open_source

CLEAN = 'id,path,text,start\n007,a.wav,NA,0.5\n1e3,b.wav,null,1\nc,c.wav,"unpaired,2\nd,d.wav,five foot two",3\n'
EXPECTED = [("007", "NA", 0.5), ("1e3", "null", 1), ("c", '"unpaired', 2), ("d", 'five foot two"', 3)]


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(open_source(path).records)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("0.5", "0,5"),
        CLEAN.replace("id,path,text,start", "Utt ID,Audio_Filepath,SENTENCE,Offset"),
        "Recordings, spring,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("c,c.wav", "id,path,text,start\nc,c.wav"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert [(record.id, record.text, record.start) for record in read(tmp_path / "m.csv", text)] == EXPECTED


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    texts=st.lists(st.text("aé 0,;|'\"\\#", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    table = io.StringIO()
    rows = [("path", "text"), *((f"{number}.wav", text) for number, text in enumerate(texts))]
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows(rows)
    records = read(tmp_path_factory.getbasetemp() / "written.csv", table.getvalue())
    assert [(record.path, record.text) for record in records] == rows[1:]


def test_quotes_typed_in_a_tsv_stay(tmp_path):
    texts = ['"Go."', '"Go," she said.', '"Go']
    records = read(tmp_path / "m.tsv", "path\ttext\n" + "".join(f"a.wav\t{text}\n" for text in texts))
    assert [record.text for record in records] == texts


def test_json_lines_keep_numbers_as_typed_and_take_an_offset_with_a_duration(tmp_path):
    first, second = read(
        tmp_path / "m.jsonl",
        '\ufeff{"ID": 1.10, "path": "a.wav", "text": "null", "speaker": 7, "duration": 2}\r\n\r\n'
        '{"audio_filepath": "d\\\\b.wav", "text": null, "offset": 1, "duration": 2.5}',
    )
    assert first[:7] == ("a.wav", "1.10", "null", "7", None, None, None)
    assert second[:7] == ("d/b.wav", "b@1.00-3.50", None, None, None, 1, 3.5)


def test_nan_in_json_is_an_empty_value(tmp_path):
    (record,) = read(tmp_path / "m.jsonl", '{"path": "a.wav", "text": NaN, "speaker": NaN, "start": NaN, "end": NaN}')
    assert record[:7] == ("a.wav", "a", None, None, None, None, None)


def test_an_unreadable_lost_and_found_is_passed_over_and_named_but_no_other_folder(tmp_path, caplog):
    def scandir(folder, real=os.scandir):  # root may read anything, so a mode would not do
        if folder.name in ("lost+found", "private"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(folder)

    for name in ("lost+found", "talks"):
        (tmp_path / name).mkdir()
    (tmp_path / "talks/a.wav").touch()
    with mock.patch("os.scandir", scandir):
        assert [record.path for record in open_source(tmp_path).records] == ["talks/a.wav"]
        assert caplog.text.count(f"Passing over {tmp_path / 'lost+found'}: Permission denied") == 1
        (tmp_path / "private").mkdir()
        with pytest.raises(UserError, match=r"private: Permission denied\. Make it readable"):
            list(open_source(tmp_path).records)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "a.wav,hello\nb.wav,file\n", "no header that names a `path`"),
        ("m.csv", "path,text\na.wav,well, yes\n", "line 2 has 3 cells"),
        ("m.csv", "path,text,speaker\nb.wav,no,\na.wav,well, yes,\n", "line 3 has 4 cells"),
        ("m.csv", 'path,text\na.wav,"two\nlines"\n', "line 3 has 1 cells.*one line"),
        ("m.csv", "path,sentence,transcript\n", "'sentence' and 'transcript'"),
        ("m.csv", "path,start_ms\na.wav,500\n", "'start_ms'.*in seconds"),
        ("m.csv", "path;start\na.wav;1,234\n", "line 2 .* decimals or thousands"),
        ("m.csv", "path,start,end\na.wav,2,1\n", "line 2 ends at 1"),
        ("m.csv", "path,start\na.wav,nan\n", "line 2 has the time 'nan'"),
        ("m.csv", "path,text\n,hello\n", "line 2 has no path"),
        ("m.csv", "path\ncafé.wav\n".encode("cp1252"), "Save it as UTF-8"),
        pytest.param("m.csv", "path\n" + "x" * 1_000_001, "line 2 is over 1,000,000", id="long line"),
        ("m.jsonl", '[{"path": "a.wav"}]', "line 1 is not a JSON object"),
        ("m.jsonl", '{"path": "a.wav", "end": Infinity}', "line 1 has the time 'Infinity'"),
        ("m.jsonl", '{"path": ["a.wav"]}', "line 1 has a list as its path"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, text)
