"""`hubert score` and `hubert align`, beside jiwer, repeated transcribing and another aligner's times.

python benchmarks/scoring.py rates LIBRISPEECH_FOLDER
python benchmarks/scoring.py coverage
python benchmarks/scoring.py tuning LIBRISPEECH_FOLDER TEXT
python benchmarks/scoring.py phone_model LIBRISPEECH_FOLDER PHONES.ctm OUT
python benchmarks/scoring.py agreement PHONE_MODEL LIBRISPEECH_FOLDER PHONES.ctm
python benchmarks/scoring.py long_recording LIBRISPEECH_FOLDER
"""

import json
import random
import statistics
import tempfile
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from jsonargparse import auto_cli
from timing import HUBERT, hubert_json, run

from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.significance import bootstrap_interval
from hubert_lightning.inference.time_files import SILENCE
from hubert_lightning.prepare.sources import open_source

MODEL = "facebook/wav2vec2-base-960h"


def transcripts(folder: Path) -> dict[Path, str]:
    return {folder.absolute() / record.path: record.text for record in open_source(folder).records}


def phone_transcripts(folder: Path, phones: Path) -> dict[Path, str]:
    times, said = read_alignments(phones), {}
    for path in transcripts(folder):
        if path.stem in times.spans:
            names = [times.phones[number] for number in times.spans[path.stem][:, 2]]
            said[path] = " ".join(name for name in names if name != SILENCE)
    return said


def write_manifest(path: Path, rows: Iterable[tuple[Path, str]]) -> Path:
    path.write_text("".join(json.dumps({"path": str(file), "text": text}) + "\n" for file, text in rows))
    return path


def rates(folder: Path, precision: str = "auto") -> None:
    """Against jiwer on the same hypotheses, and again with the references in lower case and punctuated."""
    said, rng = transcripts(folder), random.Random(0)
    forms = ["{}"] * 10 + ["{},", "{}.", "{}?!", "({})", "\u201c{}\u201d", "{} \u2014", "{};", "{}..."]
    typed = {path: " ".join(rng.choice(forms).format(word) for word in said[path].lower().split()) for path in said}
    with tempfile.TemporaryDirectory() as name:
        errors, punctuated = Path(name, "errors.jsonl"), write_manifest(Path(name, "typed.jsonl"), typed.items())
        results = {
            "score": hubert_json("score", MODEL, folder, "--errors", errors, "--precision", precision),
            "score, punctuated": hubert_json("score", MODEL, punctuated, "--precision", precision),
        }
        heard = [json.loads(line)["hypothesis"] for line in errors.read_text().splitlines()]
    peer = jiwer.process_words(list(said.values()), heard)
    results["jiwer"] = vars(peer) | {"cer": jiwer.cer(list(said.values()), heard)}
    for title, result in results.items():
        names = ("wer", "cer", "substitutions", "deletions", "insertions", "wer_interval")
        print(title, {name: result[name] for name in names if name in result})


def coverage(trials: int = 1000) -> None:
    """How often the interval holds the true rate, where each utterance has a rate of its own, mostly near 0."""
    rng = np.random.default_rng(0)
    for utterances, rate in ((50, 0.2), (160, 0.022), (160, 0.1), (1000, 0.05)):
        covered = 0
        for _ in range(trials):
            words = rng.integers(3, 50, utterances)
            low, high = bootstrap_interval(rng.binomial(words, rng.beta(0.5, 0.5 / rate - 0.5, utterances)), words)
            covered += low <= rate <= high
        print(f"{utterances} utterances at a WER of {rate:.1%}: {covered / trials:.1%} of {trials}", flush=True)


def tuning(folder: Path, text: Path, files: int = 40, runs: int = 2) -> None:
    """Whole processes. 25 runs of `transcribe` are reckoned from a few, and `score` has one more file to score."""
    *development, last = list(transcripts(folder).items())[: files + 1]
    with tempfile.TemporaryDirectory() as name:
        dev, test = write_manifest(Path(name, "dev.jsonl"), development), write_manifest(Path(name, "1.jsonl"), [last])
        hubert_json("ngram", text, lm := Path(name, "lm.arpa"))
        once = statistics.mean(run(*HUBERT, "transcribe", MODEL, dev, "--lm", lm)[1] for _ in range(runs))
        output, seconds, _ = run(*HUBERT, "score", MODEL, test, "--lm", lm, "--tune", dev, "--json")
    pairs = len(json.loads(output)["tuning"]["grid"])
    print(f"{pairs} pairs: {seconds:.1f} s, or {seconds / (pairs * once):.2f} of {pairs} runs of {once:.1f} s each")


def phone_model(folder: Path, phones: Path, out: Path, files: int = 250) -> None:
    """Fine-tune on the phones of some utterances of under 12 s, for `agreement`. It takes minutes."""
    rows = [row for row in phone_transcripts(folder, phones).items() if soundfile.info(row[0]).duration < 12]
    random.Random(0).shuffle(rows)
    out.mkdir(parents=True, exist_ok=True)
    train, valid = write_manifest(out / "train.jsonl", rows[:files]), write_manifest(out / "valid.jsonl", rows[-8:])
    options = ["--train", train, "--valid", valid, "--out", out / "run", "--preset=quick", "--data.symbols=phones"]
    print(run(*HUBERT, "finetune", MODEL, *options)[0])


def agreement(model: str, folder: Path, phones: Path) -> None:
    """The share of 10 ms frames of speech, by the given times, to which `align` gives the same phone."""
    with tempfile.TemporaryDirectory() as name:
        manifest = write_manifest(Path(name, "phones.jsonl"), phone_transcripts(folder, phones).items())
        hubert_json("align", model, manifest, Path(name, "times.ctm"))
        ours, theirs = read_alignments(Path(name, "times.ctm")), read_alignments(phones)
    same = speech = 0
    for id_ in ours.spans:
        length = theirs.spans[id_][-1, 1]
        found, wanted = (np.array([*each.phones, SILENCE])[each.frames(id_, length)] for each in (ours, theirs))
        same, speech = same + np.sum((found == wanted) & (wanted != SILENCE)), speech + np.sum(wanted != SILENCE)
    print(f"{same / speech:.1%} of {speech} frames in {len(ours.spans)} utterances")


def long_recording(folder: Path, minutes: tuple[int, ...] = (5, 60), model: str = MODEL) -> None:
    """Peak memory for utterances joined into one recording, and whether each word lands in its own utterance."""
    for length in minutes:
        with tempfile.TemporaryDirectory() as name:
            words, bounds, reached = [], [], 0.0
            with soundfile.SoundFile(Path(name, "long.wav"), "w", 16_000, 1) as recording:
                for path, text in cycle(transcripts(folder).items()):
                    recording.write(soundfile.read(path, dtype="int16")[0])
                    start, reached = reached, recording.frames / 16_000
                    words += text.split()
                    bounds += [(start, reached)] * len(text.split())
                    if reached >= 60 * length:
                        break
            Path(name, "long.txt").write_text(" ".join(words))
            _, seconds, peak = run(*HUBERT, "align", model, Path(name, "long.wav"), Path(name, "times.ctm"))
            starts, durations = np.loadtxt(Path(name, "times.words.ctm"), usecols=(2, 3), unpack=True)
        middles, (first, last) = starts + durations / 2, np.array(bounds).T
        placed = np.sum((first < middles) & (middles < last))
        print(f"{length} minutes: {peak / 2**20:.0f} MiB, {seconds:.0f} s, {placed} of {len(words)} words", flush=True)


if __name__ == "__main__":
    auto_cli([rates, coverage, tuning, phone_model, agreement, long_recording])
