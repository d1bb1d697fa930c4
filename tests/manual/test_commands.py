"""Every command of the README and the tutorial, read from the page and run at a token size."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import slurm_cluster
import soundfile
from manual_pages import ROOT, commands, read_page, shown_files, shown_output
from support import hubert

from hubert_lightning.cli import demo
from hubert_lightning.evaluation import linear_ctc
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import SHIPPED, read_settings
from hubert_lightning.system.text import read_keyed_lines

TUTORIAL = read_page("docs/tutorial.md")
FILES = {"train": 12, "dev": 3, "test": 2}
TRAINING = ["--trainer.max_steps=2", "--data.batch_seconds=10", "--data.pack_seconds=10", "--data.workers=0"]
# The page's site, made to fit the tests' Slurm, which has no GPUs.
SITE = ["--site.partition=shared", "--site.gpus=0", "--site.cpus=1", "--site.nodes=1"]
# Stands in for the doctor's `python -m hubert_lightning`, less its base-size models. test_slurm.py runs those.
QUICK_DOCTOR = f"""#!{sys.executable}
import sys
from hubert_lightning.cli import main
from hubert_lightning.doctor import doctor

doctor.MODELS = ()
doctor.check_features = doctor.measure_rate = lambda device: "left out"
del sys.argv[1:3]
main()
"""


@pytest.fixture(scope="module")
def has_slurm():
    with slurm_cluster.running() if slurm_cluster.is_installed() else contextlib.nullcontext():
        yield slurm_cluster.is_installed()


@pytest.fixture
def home(speech, tmp_path, monkeypatch):
    """A working directory with what the pages ask their reader to have."""
    said = {}
    for path in (speech / "train").rglob("*.trans.txt"):
        said |= read_keyed_lines(path)
    recordings = sorted((speech / "train").rglob("*.flac"))
    soundfile.write(tmp_path / "speech.wav", *soundfile.read(recordings.pop()))
    for split, count in FILES.items():
        (tmp_path / "audio" / split).mkdir(parents=True)
        rows = ["path\tspeaker\ttext"]
        for _ in range(count):
            path = recordings.pop()
            shutil.copy(path, tmp_path / "audio" / split)
            rows.append(f"audio/{split}/{path.name}\t{path.stem[:3]}\t{said[path.stem]}")
        (tmp_path / f"{split}.tsv").write_text("\n".join(rows))
    for name, text in shown_files(TUTORIAL).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "python").write_text(QUICK_DOCTOR)
    (tmp_path / "python").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(linear_ctc, "STEPS", 2)
    monkeypatch.setattr(demo, "MINUTES", 0.75)
    return tmp_path


def token_recipe(name):
    """Overrides that leave the recipe its stages, and its model its depth."""
    recipe = read_settings(SHIPPED / "recipes" / f"{name}.yaml")
    units = [f"rounds.{each}.targets" for each in recipe["rounds"]]
    units += [f"scored.{each}" for each in recipe.get("scored", {})]
    narrow = ["--model.encoder.width=16", "--model.encoder.ffn_width=16", "--prepare.workers=1"]
    return [*TRAINING, *narrow, *(f"--{each}.clusters=8" for each in units)]


def token_size(words):
    if words[0] == "run":
        return token_recipe(words[1])
    if words[0] == "demo":
        return token_recipe("demo") + [flag.replace("--", "--finetune.") for flag in TRAINING]
    if words[0] == "finetune":
        return [*TRAINING, "--prepare.workers=1"]
    return ["--beam=2"] * ("--lm" in words)


def run_with_site(words, has_slurm):
    if words[0] == "run":
        # Slurm accepts the jobs and holds them. test_slurm.py follows such jobs to their end.
        return hubert(*words, *SITE, "--site.sbatch=[--hold]") if has_slurm else hubert(*words, "--dry-run")
    return hubert(*words, *SITE, f"--site.python={Path.cwd() / 'python'}", fails=not has_slurm)


def check_installing(words):
    """A test may not download, so this checks what the command names."""
    extras = tomllib.loads(read_page("pyproject.toml"))["project"]["optional-dependencies"]
    named = re.fullmatch(r"install -c (\S+) -e \.\[(.*)\]", " ".join(words))
    assert (ROOT / named[1]).is_file() and set(named[2].split(",")) <= set(extras)


def follow(page, has_slurm):
    """Returns all that `hubert` printed. A kind of command that is not known here fails the test."""
    printed = ""
    for line in commands(page):
        program, *words = shlex.split(line)
        if program == "hubert":
            result = run_with_site(words, has_slurm) if "--slurm" in words else hubert(*words, *token_size(words))
            printed += result.err + result.out
        elif program == "pip":
            check_installing(words)
        elif program == "make":  # the tests cannot run themselves, so make only says what it would do
            planned = subprocess.check_output(["make", "--dry-run", *words], cwd=ROOT, text=True)
            assert "bin/pytest" in planned
        else:
            assert line.startswith("python3 -m venv "), line
            subprocess.run(["bash", "-c", line.replace(" venv ", " venv --without-pip ")], check=True)
    return printed


def is_finished(folder):
    run = Run.open(folder)
    return all(map(run.is_done, run.stages)) and (folder / "report.html").exists()


def test_the_readmes_commands_work(home, has_slurm):
    printed = follow(read_page("README.md"), has_slurm)
    assert all(is_finished(home / "runs" / name) for name in ("demo", "small", "asr"))
    assert "heard: " in printed and "speech.wav\t" in printed and "\nwer: " in printed
    assert ("queued" in printed) == has_slurm
    hubert("cancel", "runs/base")


def test_the_tutorials_commands_work_and_print_the_fields_that_it_shows(home, has_slurm):
    printed = follow(TUTORIAL, has_slurm)
    assert all(is_finished(home / "runs" / name) for name in ("hour", "asr"))
    fields = set(re.findall(r"^ *([a-z_]+):", shown_output(TUTORIAL), re.MULTILINE))
    assert "wer" in fields and not [field for field in fields if f"{field}:" not in printed]
    if has_slurm:
        assert "all-reduce: ok" in printed and re.search(r"Cancelled [1-9]\d* jobs", printed)
    else:
        assert re.search("error: .*sbatch", printed)  # the doctor's job cannot be submitted
