"""What the manual of release 0.3.0 shows still works. To break any of it, give the upgrade step in CHANGELOG.md."""

import functools
import pkgutil
import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml
from inference_helpers import save_recognizer
from support import TINY, TINY_LIPS, hubert

from hubert_lightning.cli import COMMANDS, LIGHTNING_COMMANDS
from hubert_lightning.pipeline.slurm.site import Resources
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.settings.reading import SHIPPED, leaves

RELEASED = Path(__file__).parent / "released"
MANUAL = yaml.safe_load((RELEASED / "manual-0.3.0.yaml").read_text())
LINES = MANUAL["commands"] + MANUAL["examples"]


@pytest.fixture(scope="module")
def home(speech, talking, tmp_path_factory):
    """A working directory with the inputs that planning a run and configuring a fit read."""
    home = tmp_path_factory.mktemp("manual")
    shutil.copytree(talking, home, dirs_exist_ok=True)
    shutil.unpack_archive(RELEASED / "format-1.zip", home / "released")
    for name, text in (MANUAL["files"] | {"my.yaml": "data: {seed: 1}"}).items():
        (home / name).write_text(text)
    names_of = {
        speech / "train": "audio/train english swahili/train amharic",
        speech / "train/100": "tamil",
        speech / "train/101": "zulu",
        speech / "valid": "audio/valid dev swahili/dev mixed-dev",
        speech / "valid.phones.ctm": "valid.ctm dev.ctm",
        home / "train.tsv": "labelled.tsv transcribed.tsv",
        home / "valid.tsv": "dev.tsv",
        home / "released/run/round1": "runs/first runs/base",
        home / "released/run/finetune": "runs/asr runs/av",
        home / "released/run/finetune/model.ckpt": "asr.ckpt",
    }
    for target, names in names_of.items():
        for name in names.split():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).symlink_to(target)
    return home


@pytest.mark.parametrize("line", LINES, ids=[line.split()[1] for line in LINES])
def test_a_command_is_accepted(line, home, tmp_path, monkeypatch):
    """A fit is configured, a run with settings of its own is planned, and any other command is parsed."""
    monkeypatch.chdir(home)
    _, name, *words = shlex.split(line)
    if name in LIGHTNING_COMMANDS:
        assert yaml.safe_load(hubert(name, *words, "--print_config").out)["model"]
    elif re.search(r" --\w+\.|run \w+\.yaml", line):
        assert hubert(name, *words, "--dry-run", "--out", tmp_path, "--json").json["training"]
    else:
        module_name, function_name = COMMANDS[name][0].split(":")
        module = pkgutil.resolve_name(f"hubert_lightning.{module_name}")
        stand_in = functools.wraps(getattr(module, function_name))(lambda **_: {"parsed": True})
        monkeypatch.setattr(module, function_name, stand_in)
        assert "parsed" in hubert(name, *words).out


@pytest.mark.parametrize("command", MANUAL["options"])
def test_a_command_keeps_its_options(command):
    assert set(MANUAL["options"][command]) <= set(re.findall(r"--[\w-]+", hubert(command, "--help").out))


@pytest.mark.parametrize("task", MANUAL["settings"])
def test_a_task_keeps_its_settings(task):
    released = {f"{group}.{name}" for group, names in MANUAL["settings"][task].items() for name in names}
    assert released <= set(leaves(yaml.safe_load(hubert("fit", "--task", task, "--print_config").out)))


def test_sites_keep_their_settings_and_shipped_files_their_names():
    assert set(MANUAL["site"]) <= {field.name for field in fields(Resources)}
    for folder, names in MANUAL["shipped"].items():
        assert set(names) <= {path.stem for path in (SHIPPED / folder).glob("*.yaml")}


def test_the_program_that_reads_a_corpus(talking, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    prepare(talking / "train.tsv", "corpus", workers=1)
    exec(MANUAL["programs"]["corpora"], {})
    assert capsys.readouterr().out.splitlines() == ["(15440,) (24, 96, 96)"] * 10


def test_the_programs_that_compute_features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in (("small", TINY), ("av", TINY_LIPS)):
        Path("runs", name).mkdir(parents=True)
        save_recognizer(f"runs/{name}/model.ckpt", shape | {"layers": 3})
    names = {"waveforms": [torch.randn(6400)], "mouths": [torch.zeros(10, 96, 96, dtype=torch.uint8)]}
    exec(MANUAL["programs"]["units"], names)
    assert (names["frames"][0].shape, names["stacks"][0].shape) == ((19, 32), (2, 19, 32))
    exec(MANUAL["programs"]["lips"], names)
    assert names["frames"][0].shape == (10, 32)
