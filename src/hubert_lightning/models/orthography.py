"""Case, punctuation and scripts: the ways in which two transcripts of the same words can differ."""

import re
import unicodedata
from collections.abc import Iterable, Set
from itertools import groupby, islice

APOSTROPHES = "'\u2019\u02bc\u2018`\u00b4"  # straight, right quote, modifier letter, left quote, grave, acute
# These spell words: the apostrophe, Catalan's middle dot, and Hebrew's geresh and gershayim.
WITHIN_WORDS = frozenset("'\u00b7\u05f3\u05f4")
# Unicode calls these punctuation, but they are spoken, or like Tibetan's tsheg they end each syllable.
NOT_PUNCTUATION = frozenset("%\u2030&#@\u00a7\u0f0b")
TYPEWRITTEN = {"\u201c": '"', "\u201d": '"', "\u2010": "-", "\u2011": "-"}

# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Yi
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\ua000-\ua4cf\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af]"
)
SENTENCES_TO_JUDGE_BY = 10_000
LONGEST_MEAN_WORD = 7  # letters, of which a Han character or a kana counts as WIDE_LETTERS
WIDE_LETTERS = 2.5
TAG = re.compile(r"<.+>|\[.+\]")  # such as <unk> and [noise]
SINGLE_QUOTATION = re.compile(r"(?<!\w)['\u2018](?=\w)(.{1,1000}?)['\u2019](?!\w)")
STRAY_QUOTE = re.compile(r"(?<!\w)(\u2018|['\u2019](?!\w))")


def tidy(text: str) -> str:
    """One spelling for accents that can be typed two ways, and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalise(text: str, fold_case: bool, drop_punctuation: bool) -> str:
    text = tidy(text)
    if fold_case:
        text = lower_case(text)
    if drop_punctuation:
        text = without_punctuation(text, kept=WITHIN_WORDS)
    return text


def is_unspaced(sentences: Iterable[str]) -> bool:
    """Whether text is mostly in a script that has no spaces between words, and nobody has put them in."""
    sample = list(islice(sentences, SENTENCES_TO_JUDGE_BY))
    words = [word for sentence in sample for word in sentence.split()]
    characters = "".join(words)
    if 2 * len(UNSPACED.findall(characters)) <= len(characters):
        return False
    letters = sum(WIDE_LETTERS if unicodedata.east_asian_width(each) == "W" else 1 for each in characters)
    return len(words) < 2 * len(sample) or letters > LONGEST_MEAN_WORD * len(words)


def lower_case(text: str, alphabet: Set[str] = frozenset()) -> str:
    """Turkish and Azerbaijani pair the dotted and the dotless i with capitals of their own."""
    if "\u0131" in text or "\u0130" in text or "\u0131" in alphabet:
        text = text.replace("I", "\u0131").replace("\u0130", "i")
    return tidy(text.lower())


def upper_case(text: str, alphabet: Set[str]) -> str:
    if "\u0130" in alphabet:
        text = text.replace("i", "\u0130")
    return tidy("".join(character if character in alphabet else character.upper() for character in text))


def without_punctuation(text: str, kept: Set[str]) -> str:
    """Drop the marks that are not `kept`. One between two words leaves a space, in scripts that have spaces."""
    if not any(_is_mark(character) for character in set(text) - kept):
        return text
    if "," not in kept:  # then a kept apostrophe is for spelling, and not for quoting
        text = STRAY_QUOTE.sub("", SINGLE_QUOTATION.sub(r"\1", text))
    apostrophe = next((mark for mark in APOSTROPHES if mark in kept), "")
    substitutes = {mark: plain for mark, plain in TYPEWRITTEN.items() if plain in kept}
    substitutes |= dict.fromkeys(APOSTROPHES, apostrophe)
    text = "".join(character if character in kept else substitutes.get(character, character) for character in text)

    pieces, end = [], 0
    for is_dropped, characters in groupby(text, lambda character: character not in kept and _is_mark(character)):
        run = "".join(characters)
        start, end = end, end + len(run)
        pieces.append(_in_place_of(run, text[start - 1 : start], text[end : end + 1]) if is_dropped else run)
    return tidy("".join(pieces))


def _is_mark(character: str) -> bool:
    """Punctuation, or an invisible character such as a soft hyphen or a mark of direction."""
    category = unicodedata.category(character)
    return character in APOSTROPHES or category == "Cf" or (category[0] == "P" and character not in NOT_PUNCTUATION)


def _in_place_of(marks: str, before: str, after: str) -> str:
    if marks in (".", ",", ":") and before.isdigit() and after.isdigit():  # 3.5 is not 35
        return marks
    if marks in WITHIN_WORDS or all(unicodedata.category(mark) == "Cf" for mark in marks):
        return ""
    return "" if UNSPACED.search(before + after) else " "
