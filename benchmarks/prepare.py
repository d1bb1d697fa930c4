"""Speed and memory of `prepare`. Every figure for audio comes from a fresh process.

    python benchmarks/prepare.py SPEECH flac|mp3|long|manifest|memory
    python benchmarks/prepare.py VIDEOS crops|faces
    python benchmarks/prepare.py rerun [FILES]

SPEECH is a folder of 16 kHz mono FLAC, such as LibriSpeech's dev-clean. Larger inputs are made from it with links.
VIDEOS is a folder of .mp4 or .mpg clips with sound: ready mouth crops, or talking faces.
`rerun` times the check of FILES unchanged files, a million by default. A million take 8 GB in $TMPDIR.
"""

import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import soxr
from timing import HUBERT, OFFLINE

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.media.pictures import open_container
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.system.workers import usable_cores


def measure(source: Path, corpus: Path, workers: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", str(source), str(corpus), str(workers)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def child(source: str, corpus: str, workers: str) -> None:
    started = time.perf_counter()
    prepared = prepare(Path(source), Path(corpus), int(workers))
    assert prepared is not None
    speed = prepared.header["seconds"] / (time.perf_counter() - started)
    # getrusage would count the peak of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = max(peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    print(json.dumps({"speed": speed, "megabytes": peak / 1024, "hours": prepared.header["seconds"] / 3600}))


def repeat(files: list[Path], folder: Path, hours: float) -> Path:
    count = round(hours * 3600 / np.mean([soundfile.info(file).duration for file in files]))
    for number, file in enumerate(islice(cycle(files), count)):
        link = folder / f"{number // 100}" / f"{number}{file.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    return folder


def report_scaling(name: str, source: Path, scratch: Path) -> float:
    speeds = {count: measure(source, scratch / f"corpus-{count}", count)["speed"] for count in {1, usable_cores()}}
    for count, speed in sorted(speeds.items()):
        print(f"{name}, {count} workers: {speed:.0f}x real time")
    return speeds[1]


def flac(files: list[Path], scratch: Path) -> None:
    report_scaling("16 kHz FLAC", repeat(files, scratch / "source", 4), scratch)


def mp3(files: list[Path], scratch: Path) -> None:
    clips = [scratch / f"{number}.mp3" for number in range(min(20, len(files)))]
    for file, clip in zip(files, clips, strict=False):
        soundfile.write(clip, soxr.resample(soundfile.read(file, frames=6 * 16000)[0], 16000, 48000), 48000)
    source = repeat(clips, scratch / "source", 1.5)
    started, seconds = time.perf_counter(), 0.0
    for clip in source.rglob("*.mp3"):
        audio, rate = soundfile.read(clip, dtype="float32")
        soundfile.write(io.BytesIO(), soxr.resample(audio, rate, 16000), 16000, format="FLAC")
        seconds += len(audio) / rate
    bare = seconds / (time.perf_counter() - started)
    speed = report_scaling("48 kHz MP3", source, scratch)
    print(f"decoding, resampling and encoding alone: {bare:.0f}x real time; one worker keeps {speed / bare:.0%}")


def long(files: list[Path], scratch: Path) -> None:
    speech = np.concatenate([soundfile.read(file, dtype="int16")[0] for file in files[:100]])
    with soundfile.SoundFile(scratch / "long.wav", "w", 16000, 1) as recording:
        while (left := 10 * 3600 * 16000 - recording.frames) > 0:
            recording.write(speech[:left])
    result = measure(scratch / "long.wav", scratch / "corpus", 1)
    print(f"one {result['hours']:.0f} h recording: {result['megabytes']:.0f} MB, {result['speed']:.0f}x real time")


def manifest(files: list[Path], scratch: Path) -> None:
    rows = enumerate(islice(cycle(files), 1_000_000))
    with (scratch / "rows.tsv").open("w") as table:
        table.write("id\tpath\tspeaker\ttext\n")
        table.writelines(f"u{number}\t{file}\t{number % 999}\t{'SOME WORDS ' * 8}\n" for number, file in rows)
    command = [sys.executable, __file__, "--child", str(scratch / "rows.tsv"), str(scratch / "corpus"), "1"]
    started = time.perf_counter()
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (scratch / "corpus").exists():
            time.sleep(0.05)
        print(f"a million rows: the first shard is begun after {time.perf_counter() - started:.1f} s")
        process.kill()


def write_clips(folder: Path, count: int, rng: np.random.Generator) -> None:
    for number in range(count):
        path = folder / f"{number // 1000}" / f"{folder.name}{number}.flac"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, rng.integers(-999, 999, 400 + number % 400, dtype=np.int16), 16000)


def rerun(scratch: Path, count: str = "1000000") -> None:
    """Whole commands, at the best of three."""
    train, valid, corpus, rng = scratch / "train", scratch / "valid", scratch / "corpus", np.random.default_rng(0)
    write_clips(train, int(count), rng)
    write_clips(valid, min(2000, int(count)), rng)
    prepare(train, corpus)

    def seconds(*arguments: object) -> float:
        started = time.perf_counter()
        subprocess.run([*HUBERT, *map(str, arguments)], env=os.environ | OFFLINE, check=True, capture_output=True)
        return time.perf_counter() - started

    out = scratch / "run"
    run = ["run", "small", "--train", train, "--valid", valid, "--out", out, "--data.min_seconds=0", "--dry-run"]
    seconds(*run)
    (out / "corpus").mkdir()
    (out / "corpus/train").symlink_to(corpus)
    for name, command in (("prepare", ["prepare", train, corpus]), ("run --dry-run", run)):
        best = min(seconds(*command) for _ in range(3))
        print(f"{name} again on {int(count):,} unchanged files: {best:.1f} s")


def memory(files: list[Path], scratch: Path) -> None:
    for hours in 4, 40:
        result = measure(repeat(files, scratch / f"source-{hours}", hours), scratch / f"corpus-{hours}", 1)
        print(f"{result['hours']:.0f} h: peak {result['megabytes']:.1f} MB")


def frames_per_second(count_frames: Callable[[], int]) -> float:
    """Per second of this process's CPU time, in the best of three runs."""
    rates = []
    for _ in range(3):
        started = time.process_time()
        rates.append(count_frames() / (time.process_time() - started))
    return max(rates)


def prepare_videos(name: str, files: list[Path], scratch: Path) -> Corpus:
    for number, file in enumerate(files):
        (scratch / f"{number}{file.suffix}").symlink_to(file)
    started = time.process_time()
    corpus = prepare(scratch, scratch / "corpus", workers=1, video=True)
    assert corpus is not None
    speed = corpus.header["seconds"] / (time.process_time() - started)
    print(f"{len(corpus)} clips of {name}: {speed:.1f}x real time, or {25 * speed:.0f} frames, per second of CPU time")
    return corpus


def crops(files: list[Path], scratch: Path) -> None:
    corpus = prepare_videos("ready crops", files[:300], scratch)
    numbers = range(len(corpus))

    def read() -> int:
        return sum(len(utterance.video) for utterance in corpus.read(numbers, video=True))

    def decode_sources() -> int:
        count = 0
        for file in files[:50]:
            with open_container(file) as container:
                container.streams.video[0].thread_count = 1
                count += sum(1 for _ in container.decode(video=0))
        return count

    size = sum(len(each[name]) for each in corpus.samples(numbers) for name in each if name.endswith("jpg")) / read()
    print(f"stored: {size:.0f} bytes a frame; read with tar and audio: {frames_per_second(read):.0f} frames/s")
    print(f"decoding the sources' pictures alone with PyAV: {frames_per_second(decode_sources):.0f} frames/s")


def faces(files: list[Path], scratch: Path) -> None:
    prepare_videos("faces", files[:30], scratch)


CASES: dict[str, Callable[[list[Path], Path], None]] = {
    case.__name__: case for case in (flac, mp3, long, manifest, memory, crops, faces)
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    elif sys.argv[1:2] == ["rerun"]:
        with tempfile.TemporaryDirectory() as folder:
            rerun(Path(folder), *sys.argv[2:])
    elif len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(__doc__)
    else:
        for name in sys.argv[2:]:
            pattern = "*.mp[4g]" if name in ("crops", "faces") else "*.flac"
            with tempfile.TemporaryDirectory() as folder:
                CASES[name](sorted(Path(sys.argv[1]).resolve().rglob(pattern)), Path(folder))
