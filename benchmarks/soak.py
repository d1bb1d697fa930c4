"""Kill a local run with SIGKILL at random moments, rerun the same command each time, and compare the results.

    python benchmarks/soak.py [--kills 30]

Each kill falls a random time after a stage has been announced, and the kills are spread over all the stages.
wandb is offline, as it is for a user with no login.
"""

import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from jsonargparse import auto_cli
from timing import HUBERT, OFFLINE

from hubert_lightning.prepare.synthetic.speech import synthesize

SETTINGS = [
    "--trainer.max_steps=40",
    "--trainer.checkpoints.every_steps=4",
    "--scored.plain-mfcc=null",
    "--scored.final=null",
]
RESULTS = ("*.tar", "*.safetensors", "labels.json", "corpus.json", "utterances.jsonl", "quality.json")


def start(speech: Path, out: Path) -> subprocess.Popen:
    sources = ["--train", speech / "train", "--valid", speech / "valid", "--phones", speech / "valid.phones.ctm"]
    command = [*HUBERT, "run", "small", *sources, "--out", out, *SETTINGS]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=os.environ | OFFLINE
    )


def finish(speech: Path, out: Path) -> str:
    with start(speech, out) as child:
        log = child.stderr.read()
    if child.returncode:
        raise RuntimeError(log)
    return log


def kill_during(speech: Path, out: Path, stages: list[str], delay: float) -> str | None:
    """Kill the command `delay` seconds into the first of `stages` that it runs. Returns the stage that it died in."""
    with start(speech, out) as child:
        for line in child.stderr:
            if (begun := re.match(r"\[\d+/\d+\] (\S+)", line)) and begun[1] in stages:
                time.sleep(delay)
                child.kill()
                return (
                    [begun[1], *re.findall(r"\[\d+/\d+\] (\S+)", child.stderr.read())][-1]
                    if child.wait() == -signal.SIGKILL
                    else None
                )
    raise RuntimeError("the run ended by itself")


def main(kills: int = 30, seed: int = 0) -> None:
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        speech, calm, soaked = (Path(name, part) for part in ("speech", "calm", "soaked"))
        synthesize(speech, minutes=15)
        took = {stage: float(seconds) for stage, seconds in re.findall(r"(\S+) took ([\d.]+) s", finish(speech, calm))}
        stages, hits = list(took), Counter()
        while hits.total() < kills:  # a kill that comes after the run has ended does not count
            later = stages[hits.total() * len(stages) // kills :]
            if stage := kill_during(speech, soaked, later, rng.uniform(0, 0.4 * took[later[0]])):
                hits[stage] += 1
        finish(speech, soaked)

        def files(folder: Path) -> set[Path]:
            """For each start, wandb makes a folder and the run a record of its time."""
            paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.match("attempts/[!.]*.json"))
            return {path for path in paths if path.name != "progress.json" and "wandb" not in path.parts}

        compared = [path.relative_to(calm) for pattern in RESULTS for path in calm.rglob(pattern)]
        different = [path for path in compared if (calm / path).read_bytes() != (soaked / path).read_bytes()]
        for path in (path.relative_to(calm) for path in calm.rglob("model.ckpt")):
            first, second = (torch.load(folder / path, weights_only=True)["state_dict"] for folder in (calm, soaked))
            compared.append(path)
            different += [path] * any(not torch.equal(first[key], second[key]) for key in first)
        stray = files(soaked) - files(calm)
        starts = list(soaked.rglob("offline-run-*"))
        ids = {(path.parent, path.name.split("-")[3]) for path in starts}
        split = len(ids) - len({folder for folder, _ in ids})
        print(f"wandb: {len(starts)} offline starts of {len(ids)} runs; stages with a second id: {split}")
        print(f"kills by stage: {dict(hits)}")
        print(
            f"{len(compared)} shards, indexes, codebooks and models compared; "
            f"different: {different}; stray files: {stray}"
        )
        raise SystemExit(bool(different or stray or split or not starts))


if __name__ == "__main__":
    auto_cli(main)
