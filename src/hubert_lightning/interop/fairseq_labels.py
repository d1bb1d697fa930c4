"""A corpus and its labels as the files that fairseq trains from."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.errors import UserError
from hubert_lightning.models.vocabulary import WORD_END, spell, tidy
from hubert_lightning.system.files import atomic_write, fingerprint, write_text
from hubert_lightning.system.progress import Progress

DICTIONARY_FILE = "dict.km.txt"
CODEBOOK_FILE = "codebook.txt"
SAFE_NAME = re.compile(r"\w[\w.+=@-]*")
MAX_NAME_BYTES = 200


def export_labels(corpus: str, labels: str, folder: Path, split: str = "train") -> dict[str, Any]:
    """Write a corpus's audio, manifest, units and transcripts for fairseq. The result gives the units' rate.

    Args:
        corpus: A prepared corpus.
        labels: Its labels.
        folder: Where to write. Several splits that were labelled with one codebook may share it.
        split: Names the files, such as train.tsv and train.km, and the folder of audio.
    """
    audio, units, folder = Corpus(corpus), LabelSet(labels), Path(folder).resolve()
    if not units.belongs_to(audio):
        raise UserError(f"{labels} holds the labels of another corpus than {corpus}. Give the two that go together.")
    if not SAFE_NAME.fullmatch(split):
        raise UserError(f"The split {split!r} cannot name a file. Use letters, digits, - and _.")
    if (folder / f"{split}.tsv").exists():
        raise UserError(f"{folder / split}.tsv already exists. Choose another folder, or another --split.")
    _write_dictionary(folder / DICTIONARY_FILE, len(units.counts))
    _record_codebook(folder / CODEBOOK_FILE, units.codebook)

    suffixes = ["tsv", "km", *(["wrd", "ltr"] if audio.header["transcribed"] else [])]
    with ExitStack() as stack, Progress("export", len(audio), "utterances") as progress:
        # The manifest is opened first, so it appears last: where it exists, the split is whole.
        files = {suffix: stack.enter_context(atomic_write(folder / f"{split}.{suffix}")) for suffix in suffixes}
        files["tsv"].write(f"{folder / split}\n".encode())
        for shard in range(len(audio.shards)):
            numbers = audio.utterances_of(shard)
            (folder / split / f"{shard:06d}").mkdir(parents=True, exist_ok=True)
            for number, sample, sequence in zip(numbers, audio.samples(numbers), units.read(numbers), strict=True):
                name = f"{shard:06d}/{_file_name(sequence.id)}.flac"
                (folder / split / name).write_bytes(sample["flac"])
                text = json.loads(sample["json"]).get("text") or ""
                lines = {
                    "tsv": f"{name}\t{audio.num_samples[number]}",
                    "km": " ".join(map(str, sequence.units.tolist())),
                    "wrd": tidy(text),
                    "ltr": " ".join("|" if symbol == WORD_END else symbol for symbol in spell(text, "characters")),
                }
                for suffix, file in files.items():
                    file.write(f"{lines[suffix]}\n".encode())
                progress.advance()
    return {"manifest": f"{folder / split}.tsv", "utterances": len(audio), "label_rate": units.frame_rate}


def _write_dictionary(path: Path, num_units: int) -> None:
    text = "".join(f"{unit} 1\n" for unit in range(num_units))  # fairseq does not use the counts
    if path.exists() and path.read_text() != text:
        raise UserError(f"{path} does not list the {num_units} units of these labels. Choose another folder.")
    write_text(path, text)


def _record_codebook(path: Path, codebook: str) -> None:
    """Two codebooks of one size have the same dictionary, but their units mean different things."""
    if path.exists() and path.read_text().strip() != codebook:
        raise UserError(f"{path.parent} holds the units of another codebook. Choose another folder.")
    write_text(path, f"{codebook}\n")


def _file_name(utterance_id: str) -> str:
    """The id itself wherever it is safe, because readers take a file's name as its id."""
    is_safe = SAFE_NAME.fullmatch(utterance_id) and len(utterance_id.encode()) <= MAX_NAME_BYTES
    return utterance_id if is_safe else fingerprint(utterance_id)
