"""Language models as other tools write them, and as `hubert ngram` builds them."""

import bz2
import gzip
import lzma
import struct

import pytest
import torch
from inference_helpers import relabelled, write_manifest, write_spoken
from support import hubert, refusal

from hubert_lightning.errors import UserError
from hubert_lightning.inference.beam_search import open_search
from hubert_lightning.inference.language_model import read_words
from hubert_lightning.models.vocabulary import Vocabulary

ARPA = """\\data\\
ngram 1=6
ngram 2=2

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.3
-1\t</s>
-1\tA\t-0.3
-1\tB\t-0.3
-1\tC\t-0.3

\\2-grams:
-0.1\t<s> A
-0.1\tA B

\\end\\
"""
SPHINX = "A model made by\nanother tool.\n\n" + ARPA.replace("\t", " ")
SAVED = {
    "plain": ARPA.encode(),
    "gzip": gzip.compress(ARPA.encode()),
    "bzip2": bz2.compress(ARPA.encode()),
    "xz": lzma.compress(ARPA.encode()),
    "sphinx": SPHINX.encode(),
    "sphinx, gzip": gzip.compress(SPHINX.encode()),
    "notepad": ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
    "lower case": ARPA.lower().encode(),
    "upper-case tags": ARPA.replace("s>", "S>").replace("unk", "UNK").encode(),
    "irstlm": ("\n" + ARPA.replace("ngram 1=", "ngram  1=     ").replace("B\n\n", "B\n")).encode(),
    "loose numbers": ARPA.replace("-0.1\tA B", "0.0001\tA B\t-0.2").replace("1=6", "1=7").encode(),
    "punctuated": ARPA.replace("B", "b,").replace("A", "“A").encode(),
    "1-grams only": ARPA.replace("ngram 2=2\n", "").replace("-1\tC", "-2\tC").split("\\2")[0].encode() + b"\\end\\\n",
}
CAPITALS = Vocabulary(["", " ", "A", "B", "C"])


def heard(vocabulary, *frames):
    """Log probabilities for frames that are each one symbol, or two of which the second is a little likelier."""
    scores = torch.full((len(frames), len(vocabulary.symbols)), 1e-6)
    for row, frame in zip(scores, frames, strict=True):
        for symbol, share in zip(frame, (0.45, 0.55), strict=True) if isinstance(frame, tuple) else [(frame, 1)]:
            row[vocabulary.symbols.index(symbol)] = share
    return scores.log()


def searched(vocabulary, lm, *frames, lexicon=None):
    return vocabulary.decode(open_search(vocabulary, 50, lm, lexicon).path([(heard(vocabulary, *frames), True)]))


def built(folder, text, *options):
    (folder / "text.txt").write_text(text)
    hubert("ngram", folder / "text.txt", folder / "lm.arpa", *options)
    return folder / "lm.arpa"


def write_binary(path, words, with_words=True):
    """KenLM's probing format, with no 2-grams, and the second of the words likelier than the others."""

    def murmur(word):  # MurmurHash64A, for under eight bytes
        factor, mask, data = 0xC6A4A7935BD1E995, (1 << 64) - 1, word.encode()
        value = ((len(data) * factor) ^ int.from_bytes(data, "little")) * factor & mask
        value = (value ^ value >> 47) * factor & mask
        return value ^ value >> 47

    names = ["<unk>", "<s>", "</s>", *words]
    buckets = [(0, 0)] * int(1.5 * len(names))
    for number, name in enumerate(names[1:], 1):
        place = murmur(name) % len(buckets)
        while buckets[place][0]:
            place = (place + 1) % len(buckets)
        buckets[place] = murmur(name), number
    header = b"mmap lm http://kheafield.com/code format version 5\n".ljust(56, b"\0")
    header += struct.pack("<3f2I4xQB3xfI?3xI2Q4x", 0, 1, -0.5, 1, 2**32 - 1, 1, 2, 1.5, 0, with_words, 0, len(names), 0)
    table = struct.pack("<2I", 0, len(names)) + b"".join(struct.pack("<QI", *bucket) for bucket in buckets)
    logarithms = [-100, -99, -1, *(-0.5 if word == words[1] else -2 for word in words), 0]
    weights = b"".join(struct.pack("<2f", logarithm, 0) for logarithm in logarithms)
    path.write_bytes(header + table + weights + bytes(12) + ("\0".join([*names, ""]).encode() if with_words else b""))
    return path


@pytest.mark.parametrize("way", SAVED)
def test_an_arpa_file_settles_doubt_however_it_is_saved(way, tmp_path):
    (tmp_path / "lm").write_bytes(SAVED[way])
    assert searched(CAPITALS, tmp_path / "lm", "A", " ", ("B", "C")) == "A B"


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        (b"just some text", "neither an ARPA file"),
        (ARPA.encode("utf-16"), "in UTF-8"),
        (ARPA.encode()[:-8], "stops before"),
        (SAVED["gzip"][:-20], "damaged"),
        (ARPA.replace("-0.1\tA B", "A B").encode(), "line 15 is not a 2-gram"),
        (ARPA.replace("A", "Д").replace("B", "Б").encode(), "can spell only 1 of the 3"),
    ],
)
def test_a_bad_model_is_refused(contents, fault, tmp_path):
    (tmp_path / "lm").write_bytes(contents)
    with pytest.raises(UserError, match=fault):
        open_search(CAPITALS, 50, tmp_path / "lm")


@pytest.mark.parametrize("listed", [None, "A\nB\nC\n", "a AH\nb(2) B IY\nc S IY\n"])
def test_a_binary_model_and_a_lexicon_may_each_be_in_any_case(listed, tmp_path):
    lexicon = listed and tmp_path / "words.txt"
    if lexicon:
        lexicon.write_text(listed)
    assert searched(CAPITALS, write_binary(tmp_path / "lm.bin", "abc"), "A", " ", ("B", "C"), lexicon=lexicon) == "A B"


def test_a_lexicon_of_which_the_model_knows_nothing_is_refused(tmp_path):
    (lexicon := tmp_path / "words.txt").write_text("AB\nBA\n")
    for with_words in (True, False):
        with pytest.raises(UserError, match="knows none of the words"):
            open_search(CAPITALS, 50, write_binary(tmp_path / "lm.bin", "abc", with_words), lexicon)
    with pytest.raises(UserError, match="built without its words"):
        open_search(CAPITALS, 50, tmp_path / "lm.bin")


@pytest.mark.parametrize("space", [[" "], []])
@pytest.mark.parametrize("maker", ["ngram", "characters without spaces", "segmented words"])
def test_a_script_with_no_spaces_can_say_new_sentences(maker, space, tmp_path):
    vocabulary = Vocabulary(["", *space, *"我你喝吃茶饭水果"])
    if maker == "ngram":
        lm = built(tmp_path, "我喝茶。\n我喝茶。\n你吃水果\n我吃饭\n", "--drop-punctuation")
        assert set(read_words(lm)) == {"<s>", "</s>", "<unk>", "|", *"我你喝吃茶饭水果"}
    else:
        fruit = "水果" if maker == "segmented words" else "水 果"
        lm = built(tmp_path, f"我 喝 茶\n我 喝 茶\n你 吃 {fruit}\n我 吃 饭\n")
    frames = ["你", "你", "", "喝", "喝", "", ("茶", "饭"), "", "吃", "", "水", "果", "果", "", *space]
    assert searched(vocabulary, lm, *frames) == "你喝茶吃水果"


def test_models_over_letters_and_phones_write_what_they_never_saw(tmp_path):
    lm = built(tmp_path, "ab ab\nab c\n", "--unit=characters")
    assert searched(CAPITALS, lm, "C", "A", ("B", "C"), " ", "C") == "CAB C"
    phones = Vocabulary(["", "AH", "N", "M"], "phones")
    with pytest.raises(UserError, match="not over the model's symbols"):
        open_search(phones, 50, lm)
    lm.unlink()
    assert searched(phones, built(tmp_path, "AH N\nM AH N\n"), "N", "AH", ("N", "M")) == "N AH N"


def test_a_symbol_that_nfc_splits_can_be_written_with_a_language_model(exact, tmp_path):
    letters = "ক\u09dfমল"
    text, model = (
        "DA ON AD ND".translate(str.maketrans("DAON", letters)),
        relabelled(exact, tmp_path / "m.ckpt", letters),
    )
    audio = write_spoken(tmp_path / "a.wav", text, letters)
    assert hubert("transcribe", model, audio, "--lm", built(tmp_path, text), "--json").json["text"] == text


def test_text_gives_the_same_model_in_whatever_it_is_kept(tmp_path):
    wanted = built(tmp_path, "a b c\nfile\n").read_text()
    (tmp_path / "typed").write_text("\ufeffA, b  c.\r\n\r\n“File”")
    (tmp_path / "1-2.trans.txt").write_text("1-2-0 A B C\n1-2-1 FILE\n")
    rows = [("absent.wav", "a b c"), ("lost.wav", "file")]
    sources = [write_manifest(tmp_path / name, rows) for name in ("rows.tsv", "rows.txt")]
    for source in (tmp_path / "typed", tmp_path / "1-2.trans.txt", *sources):
        hubert("ngram", source, out := tmp_path / f"{source.name}.arpa", "--fold-case", "--drop-punctuation")
        assert out.read_text() == wanted
    (tmp_path / "empty.txt").write_text("\n")
    assert "no transcripts or text" in refusal("ngram", tmp_path / "empty.txt", tmp_path / "empty.arpa")
