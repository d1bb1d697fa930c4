"""Other toolkits' sources, and `--speech-only`. Every figure for `prepare` comes from a fresh process.

    python benchmarks/sources.py parquet SPEECH            the rate, beside the same audio as files
    python benchmarks/sources.py memory SPEECH [GB...]     peak memory on 1 and 10 GB, which takes 13 GB in $TMPDIR
    python benchmarks/sources.py cuts SPEECH               the start on a million lhotse cuts
    python benchmarks/sources.py speech SPEECH PHONES      what `--speech-only` keeps, and its speed

SPEECH is a folder of 16 kHz mono audio in LibriSpeech's layout, and PHONES a CTM file of its phone times.
"""

import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow
import soundfile
import soxr
from pyarrow import parquet as pq
from timing import HUBERT

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.piece_ids import STRETCH_ID
from hubert_lightning.corpus.silence import silence_share
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.prepare.sources.record import is_audio

RATE = 16_000
GROUP_ROWS = 100  # as in most audio datasets on the Hub
# The child reports its own peak, since the kernel would count that of the process which started it.
CHILD = """
import sys
from pathlib import Path
from hubert_lightning.prepare.prepare import prepare
prepare(Path(sys.argv[1]), Path(sys.argv[2]), workers=1, speech_only=len(sys.argv) > 3)
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def prepared(source: Path, corpus: Path, *options: str) -> tuple[float, float, float]:
    """Times real time by the clock and by CPU time, and peak megabytes."""
    shutil.rmtree(corpus, ignore_errors=True)
    before = os.times()
    peak = subprocess.run([sys.executable, "-c", CHILD, source, corpus, *options], check=True, capture_output=True)
    after, header = os.times(), Corpus(corpus).header
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    seconds = header["seconds"] + header.get("non_speech_seconds", 0)
    return seconds / (after.elapsed - before.elapsed), seconds / cpu, int(peak.stdout) / 1024


def audio_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.resolve().rglob("*") if is_audio(file.name))


def write_parquet(path: Path, clips: list[bytes], count: int) -> None:
    def groups() -> Iterator[pyarrow.Table]:
        rows = enumerate(islice(cycle(clips), count))
        while group := [
            {"audio": {"bytes": data, "path": f"{n}"}, "text": "A"} for n, data in islice(rows, GROUP_ROWS)
        ]:
            yield pyarrow.Table.from_pylist(group)

    with pq.ParquetWriter(path, next(groups()).schema, compression="snappy", use_dictionary=False) as writer:
        for group in groups():
            writer.write_table(group)


def encoded(files: list[Path], form: str, rate: int = RATE, subtype: str = "PCM_16") -> list[bytes]:
    clips = []
    for file in files:
        buffer = io.BytesIO()
        soundfile.write(buffer, soxr.resample(soundfile.read(file)[0], RATE, rate), rate, subtype, format=form)
        clips.append(buffer.getvalue())
    return clips


def parquet(scratch: Path, speech: Path) -> None:
    """FLAC at 16 kHz is only checked and copied, so it leaves the least work to hide the reading behind."""
    for form in "FLAC", "WAV":
        clips, count, folder = encoded(audio_files(speech)[:160], form), 3000, scratch / form
        folder.mkdir()
        for number, data in enumerate(islice(cycle(clips), count)):
            (folder / f"{number}.{form}").write_bytes(data)
        (folder / "list.csv").write_text("path,text\n" + "".join(f"{number}.{form},A\n" for number in range(count)))
        write_parquet(folder / "all.parquet", clips, count)
        files, table = (prepared(folder / name, scratch / "corpus") for name in ("list.csv", "all.parquet"))
        print(
            f"{form}: files {files[0]:.0f}x real time, Parquet {table[0]:.0f}x, which is {table[0] / files[0]:.0%}; "
            f"by CPU time {files[1]:.0f}x and {table[1]:.0f}x, {table[1] / files[1]:.0%}",
            flush=True,
        )
        shutil.rmtree(folder)


def memory(scratch: Path, speech: Path, *sizes: object) -> None:
    """Audio at 48 kHz and 32 bits has few hours to the gigabyte, which keeps this short."""
    clips = encoded(audio_files(speech)[:GROUP_ROWS], "WAV", 48_000, "FLOAT")
    for gigabytes in map(float, map(str, sizes or (1, 10))):
        write_parquet(scratch / "all.parquet", clips, round(gigabytes * 1e9 / np.mean(list(map(len, clips)))))
        peak = prepared(scratch / "all.parquet", scratch / "corpus")[2]
        size, group = (scratch / "all.parquet").stat().st_size, sum(map(len, clips))
        print(f"{size / 1e9:.1f} GB in row groups of {group / 1e6:.0f} MB: peak {peak:.0f} MB", flush=True)


def cuts(scratch: Path, speech: Path) -> None:
    """Each cut is as lhotse writes it, with its recording and one supervision, and names another file than the last."""
    from lhotse import Recording, SupervisionSegment

    lines = []
    for file in audio_files(speech)[:160]:
        cut = Recording.from_file(file, "ID").to_cut()
        words = "SOME WORDS " * 8
        cut.supervisions = [SupervisionSegment("ID", "ID", 0, cut.duration, 0, words, "English", file.parent.name)]
        lines.append(json.dumps(cut.to_dict()) + "\n")
    with gzip.open(scratch / "cuts.jsonl.gz", "wt", compresslevel=1) as manifest:
        manifest.writelines(line.replace('"ID"', f'"u{n}"') for n, line in enumerate(islice(cycle(lines), 1_000_000)))
    started = time.perf_counter()
    with subprocess.Popen([*HUBERT, "prepare", scratch / "cuts.jsonl.gz", scratch / "corpus", "--workers=1"]) as child:
        while child.poll() is None and not (scratch / "corpus").exists():
            time.sleep(0.05)
        seconds, ticks = time.perf_counter() - started, Path(f"/proc/{child.pid}/stat").read_text().split()[13:15]
        child.kill()
    cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    print(f"a million cuts: the first shard is begun after {seconds:.1f} s, or {cpu:.1f} s of CPU time")


def noise(kind: str, length: int, rng: np.random.Generator) -> np.ndarray:
    """At a power of 1."""
    seconds = np.arange(length) / RATE
    if kind == "hum":
        sound = sum(np.sin(2 * np.pi * 50 * harmonic * seconds) / harmonic for harmonic in range(1, 12))
    else:
        slope = {"white": 0, "pink": 0.5, "brown": 1, "gusts": 0.75, "knocks": 0.5}[kind]
        weights = np.fft.rfftfreq(length, 1 / RATE).clip(20) ** -slope
        sound = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * weights, length)
    if kind == "gusts":
        sound *= np.interp(seconds, np.arange(200) * 0.7, rng.random(200) ** 2)
    if kind == "knocks":
        sound *= np.exp(-30 * (seconds % rng.uniform(0.5, 2))) + 0.01
    return sound / sound.std()


def speech(scratch: Path, folder: Path, phones: Path) -> None:
    """Sentences with 3 to 20 s between them, of digital silence or of a noise from 40 dB below them to as loud."""
    alignments = read_alignments(phones)
    files = [file for file in audio_files(folder) if file.stem in alignments.spans]
    files = files[:: max(1, len(files) // 100)][:100]
    is_spoken = np.array([phone != "SIL" for phone in alignments.phones] + [False])
    for name, gain, snr_db in ("clean", 1, None), ("30 dB quieter", 0.03, None), ("noise at 5 dB throughout", 1, 5):
        rng, parts, spoken = np.random.default_rng(0), [], []
        for file, kind in zip(files, cycle(["none", "white", "pink", "brown", "hum", "gusts", "knocks"])):
            audio, length = soundfile.read(file)[0], int(rng.integers(3, 21)) * RATE
            audio = audio[: len(audio) // 160 * 160]
            level = audio.std() * 10 ** rng.uniform(-2, 0)
            part = np.concatenate([np.zeros(length) if kind == "none" else level * noise(kind, length, rng), audio])
            if snr_db:
                part += audio.std() * 10 ** (-snr_db / 20) * noise("pink", len(part), rng)
            parts.append(gain * part.clip(-1, 1))
            spoken += [np.zeros(length // 160, bool), is_spoken[alignments.frames(file.stem, len(audio) // 160)]]
        soundfile.write(scratch / "field.flac", np.concatenate(parts), RATE)
        wanted, speeds = np.concatenate(spoken), prepared(scratch / "field.flac", scratch / "corpus", "speech")
        kept, corpus = np.zeros_like(wanted), Corpus(scratch / "corpus")
        for entry, length in zip(corpus.metadata(), corpus.num_samples, strict=True):
            first = round(float(STRETCH_ID.fullmatch(entry["id"])[2]) * 100)
            kept[first : first + length // 160] = True
        after = silence_share(corpus)
        prepared(scratch / "field.flac", scratch / "corpus")
        print(
            f"{name}, {len(wanted) / 6000:.0f} min of which {wanted.mean():.0%} is speech: keeps "
            f"{kept[wanted].mean():.2%} of the speech, drops {1 - kept[~wanted].mean():.1%} of the rest; "
            f"{speeds[0]:.0f}x real time, {speeds[1]:.0f}x by CPU time; "
            f"silence_share goes from {silence_share(Corpus(scratch / 'corpus')):.0%} to {after:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (parquet, memory, cuts, speech)}
    if len(sys.argv) < 3 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        cases[sys.argv[1]](Path(scratch), *map(Path, sys.argv[2:]))
