"""Small recordings for the corpus tests."""

import csv
import os
import tempfile
from pathlib import Path

import av
import numpy as np
import soundfile

from hubert_lightning.prepare.prepare import prepare


def chirp(seconds, rate=16000, pitch=200):
    """No two stretches are alike, so a shift in time shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (pitch + 40 * time) * time)).astype(np.float32)


def write_audio(path, audio=None, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(os.fsencode(path), chirp(0.5, rate) if audio is None else audio, rate, **options)
    return path


def write_with_ffmpeg(path, audio, rate, codec, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def by_id(corpus):
    utterances = {utterance.metadata["id"]: utterance for utterance in corpus.read(range(len(corpus)))}
    assert len(utterances) == len(corpus)
    return utterances


def reasons(folder):
    with (folder / "rejects.tsv").open(encoding="utf-8") as file:
        return {row["id"]: row["reason"] for row in csv.DictReader(file, delimiter="\t")}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def similarity(first, second):
    return np.corrcoef(first, second)[0, 1]


# Two sounds that are unlike each other, and that 16 bits hold exactly.
A, B = (np.round(chirp(seconds, pitch=pitch) * 32768) / 32768 for seconds, pitch in ((2.3, 200), (1.955, 900)))
CALL = np.column_stack([A, np.pad(B, (0, len(A) - len(B)))])


def prepared(source, **options):
    """Each utterance's text and audio, by id. The audio is named if it is A or B."""
    with tempfile.TemporaryDirectory() as folder:
        found = {}
        for id_, utterance in by_id(prepare(source, Path(folder, "corpus"), workers=1, **options)).items():
            name = "A" if np.array_equal(utterance.audio, A) else "B" if np.array_equal(utterance.audio, B) else None
            found[id_] = utterance.metadata.get("text"), name or utterance.audio
    return found


def write_files(folder, files):
    """Text is written as it is, and arrays as audio."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_bytes(content.encode())
        else:
            is_sphere = name.lower().endswith((".sph", ".wv1"))
            write_audio(folder / name, (content * 32768).astype(np.int16), format="NIST" if is_sphere else None)
    return folder
