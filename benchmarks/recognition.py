"""Transcribing, beside transformers.

python benchmarks/recognition.py transcribe LIBRISPEECH_FOLDER
python benchmarks/recognition.py memory LIBRISPEECH_FOLDER MODEL
"""

import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from jsonargparse import auto_cli
from timing import HUBERT, run

MODEL = "facebook/wav2vec2-base-960h"
PEER = """
import sys, soundfile, torch, transformers
name, dtype, *files = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForCTC.from_pretrained(name, dtype=getattr(torch, dtype))
for file in files:
    audio = processor(soundfile.read(file, dtype="float32")[0], sampling_rate=16000, return_tensors="pt").input_values
    with torch.inference_mode():
        print(file, processor.decode(model(audio.to(model.dtype)).logits[0].argmax(1)), sep="\\t")
"""
WAYS = {
    "ours, defaults": [*HUBERT, "transcribe", MODEL],
    "transformers, fp32 (its default)": [sys.executable, "-c", PEER, MODEL, "float32"],
    "ours, fp32": [*HUBERT, "transcribe", "--precision=fp32", MODEL],
    "transformers, bf16": [sys.executable, "-c", PEER, MODEL, "bfloat16"],
    "ours, fp32, 120 s at once": [*HUBERT, "transcribe", "--precision=fp32", "--batch-seconds=120", MODEL],
}


def transcribe(folder: Path, ways: tuple[int, ...] = (0, 1, 2, 3, 4), files: int | None = None) -> None:
    """Whole processes, start-up included."""
    said = dict(line.split(" ", 1) for path in folder.rglob("*.trans.txt") for line in path.read_text().splitlines())
    paths = sorted(folder.rglob("*.flac"))[:files]
    audio_seconds = sum(soundfile.info(path).duration for path in paths)
    for name, command in (list(WAYS.items())[way] for way in ways):
        output, seconds, _ = run(*command, *paths)
        edits = jiwer.process_words(
            [said[path.stem] for path in paths], [line.split("\t")[1] for line in output.splitlines()]
        )
        errors = edits.substitutions + edits.deletions + edits.insertions
        words = edits.substitutions + edits.deletions + edits.hits
        print(
            f"{name}: {seconds:.1f} s, {audio_seconds / seconds:.1f}x real time, {errors} errors in {words} words",
            flush=True,
        )


def memory(folder: Path, model: str, lm: Path | None = None) -> None:
    """Peak memory for one file of 5 minutes, and of an hour."""
    speech = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in sorted(folder.rglob("*.flac"))])[
        : 300 * 16_000
    ]
    for repeats in (1, 12):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with soundfile.SoundFile(file.name, "w", 16_000, 1) as audio:
                for _ in range(repeats):
                    audio.write(speech)
            _, seconds, peak = run(*HUBERT, "transcribe", model, file.name, *(["--lm", lm] if lm else []))
        print(f"{5 * repeats} minutes: {peak / 2**20:.0f} MiB, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    auto_cli([transcribe, memory])
