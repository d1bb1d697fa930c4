"""A researcher's own task, layer, front end, features and quantizer, and the commands of docs/extending.md."""

import ast
import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from extending_helpers import OTHER_METHODS, fit_method
from manual_pages import ROOT, commands, read_page
from support import (
    TINY,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    spy,
    tone_audio,
)

import hubert_lightning
from hubert_lightning import Encoder, EncoderConfig, Pack, Task, UserError
from hubert_lightning.media.audio import encode_flac
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import merged
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.codebook import read_header

MANUAL = read_page("docs/extending.md")
EXAMPLES = ("best_rq", "conformer")
TOKEN_SIZE = {
    "run": "--trainer.max_steps=2 --data.min_seconds=0 --data.batch_seconds=4 --data.pack_seconds=4 "
    "--scored.final.clusters=4 --scored.final.layer=1 --model.encoder.layers=2 --prepare.workers=1",
    "finetune": "--trainer.max_steps=2 --data.batch_seconds=4 --data.pack_seconds=4 --prepare.workers=1",
}


def forget_the_examples():
    for name in EXAMPLES:
        sys.modules.pop(name, None)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working directory with the examples, where nothing has been imported."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    forget_the_examples()
    yield tmp_path
    forget_the_examples()


def write_speech(folder, count, seed):
    rng = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        letters = rng.integers(4, size=4)
        (folder / f"{number}.flac").write_bytes(encode_flac(tone_audio(letters.repeat(20), rng)))
        (folder / f"{number}.txt").write_text("".join("abcd"[each] for each in letters))


def test_the_manuals_commands_work(home):
    write_speech(home / "train", 8, seed=0)
    write_speech(home / "valid", 3, seed=1)
    shown = [shlex.split(line.removeprefix("hubert ")) for line in commands(MANUAL)]
    for words in shown:
        forget_the_examples()  # each command is a new process for the user
        hubert(*words, *TOKEN_SIZE.get(words[0], "").split())
    assert {"run", "features", "cluster", "finetune"} <= {words[0] for words in shown}
    assert [stage.kind for stage in Run.open(home / "runs/best-rq").stages][:2] == ["prepare", "train"]
    assert "valid/masked_accuracy" in (home / "runs/best-rq/round1/metrics.jsonl").read_text()
    assert (home / "runs/best-rq/report.html").exists()

    forget_the_examples()
    for words in (
        ["features", "runs/conformer", "valid/0.flac", "--layer=1", "--out=x.npz"],
        ["units", "conformer.safetensors", "valid/0.flac"],
    ):
        assert re.search("conformer.Conformer .* `--import conformer`", refusal(*words))
    assert "`--import best_rq`" in refusal("validate", "--ckpt_path=runs/best-rq")
    with pytest.raises(UserError, match="import best_rq first"):
        Task.load_from_checkpoint("runs/best-rq")
    hubert("report", "runs/best-rq")
    hubert("status", "runs/conformer")
    assert not set(EXAMPLES) & set(sys.modules)


def test_the_examples_import_only_what_the_manual_names():
    for name in EXAMPLES:
        tree = ast.parse((ROOT / f"examples/{name}.py").read_text())
        ours = [each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom) and "hubert" in each.module]
        assert [each.module for each in ours] == ["hubert_lightning"]
        assert all(f"`{alias.name}" in MANUAL for alias in ours[0].names)


def test_an_outside_task_and_layer_survive_a_signal_and_two_ranks(tones, home):
    encoder = TINY | {"frontend": "filterbank", "mixing": "conformer.Conformer"}
    settings = {
        "task": "best_rq.BestRq",
        "model": {"encoder": encoder, "codes": 16},
        "trainer": {"precision": "64-true"},
    }
    data = {name: tones[name] for name in ("train", "valid")}
    imports = ["--import", "examples/best_rq.py", "--import=examples/conformer.py"]
    hubert(*fit_arguments(data, "one", settings), *imports)

    stop = {"trainer": {"callbacks": [spy("Interrupt", name="SIGTERM", step=2)], "devices": 2}}
    assert "saved step" in hubert_process(*fit_arguments(data, "two", settings, stop), *imports, fails=True).err
    assert "codes=16 (now 8)" in refusal(*fit_arguments(data, "two", settings), "--model.codes=8")
    assert "Continuing" in hubert(*fit_arguments(data, "two", settings)).err
    assert_same_weights(home / "one/model.ckpt", home / "two/model.ckpt", 1e-9)


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_each_method_takes_the_gpus_path_and_nothing_gives_way(tones, tmp_path, monkeypatch, method):
    forget_the_examples()
    monkeypatch.setattr(sys, "path", list(sys.path))
    log = fit_method(method, tones, tmp_path, {"callbacks": [spy("OnStandInGpu")]}).err
    forget_the_examples()
    assert "4 at a time" in log and "Going on without" not in log
    rows = read_metrics(tmp_path)
    assert np.isfinite(rows[-1]["valid/loss"]) and rows[-2]["train/skipped_updates"] == 0


def test_an_outside_layer_keeps_to_each_utterance(home):
    sys.path.append(str(home / "examples"))
    from conformer import Conformer

    encoder = Encoder(EncoderConfig(**TINY, mixing=Conformer)).double().eval()
    assert encoder.config.mixing == {"class_path": "conformer.Conformer", "init_args": {"kernel": 31}}
    waveforms = [torch.randn(samples, dtype=torch.float64) for samples in (9000, 400, 23_000)]
    for together, waveform in zip(encoder.features(waveforms), waveforms, strict=True):
        torch.testing.assert_close(together, encoder.features([waveform])[0], rtol=0, atol=1e-12)
    pack = Pack.of(waveforms, np.arange(27 + 1 + 71) % 3 == 0)
    torch.testing.assert_close(encoder(pack, pack.masked)[0], encoder(pack)[0][pack.masked.index])


def test_a_recipe_takes_outside_features_a_quantizer_and_a_front_end(tones, tmp_path):
    targets = {
        "features": {"class_path": "extending_helpers.Spectra", "init_args": {"bins": 9}},
        "quantizer": "extending_helpers.EvenlySpaced",
        "clusters": 6,
    }
    recipe = {
        "model": {"encoder": TINY | {"frontend": "extending_helpers.Windows"}},
        "data": {"batch_seconds": 6, "pack_seconds": 6, "min_seconds": 0},
        "trainer": {"max_steps": 2},
        "rounds": {"round1": {"targets": targets}},
        "scored": {"final": {"features": "round1", "layer": 2, "clusters": 4}},
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(recipe))
    run = [
        "run",
        tmp_path / "own.yaml",
        "--train",
        tones["train"],
        "--valid",
        tones["valid"],
        "--out",
        tmp_path / "run",
    ]
    options = ["--rounds.round1.targets.quantizer.init_args.offset=1", "--model.encoder.frontend.init_args.gain=2"]
    assert "nonsense" in refusal(*run, "--model.encoder.frontend.init_args.nonsense=2")
    assert "the front end is extending_helpers.Windows" in refusal(*run, "--model.encoder.conv_bias=true")
    assert [row["clusters"] for row in hubert(*run, *options, "--json").json] == [6, 4]
    stored = read_header(tmp_path / "run/round1/units/codebook.safetensors")["settings"]
    assert (stored["features"]["init_args"], stored["quantizer"]["init_args"]) == ({"bins": 9}, {"offset": 1})
    assert hubert_lightning.load(tmp_path / "run").frontend.window.max() == 2
    assert "gain=2" in refusal(*run, options[0])

    cluster = ["cluster", tones["train"], tmp_path / "own.safetensors", "--features", "extending_helpers.Spectra"]
    assert "takes no iterations" in refusal(*cluster, "--quantizer=extending_helpers.EvenlySpaced", "--iterations=3")
    assert "not a subclass of Quantizer" in refusal(*cluster, "--quantizer=extending_helpers.Spectra")
    hubert(*cluster, "--features.init_args.bins=5", "--clusters=3")
    assert read_header(cluster[2])["settings"]["features"]["init_args"] == {"bins": 5}


@pytest.mark.parametrize("place", ["task", "mixing", "model", "data", "optimizer", "option", "text"])
def test_no_checkpoint_can_have_a_module_imported(tones, home, place):
    (home / "trap.py").write_text("open('sprung', 'w')")
    sys.path.append(str(home))
    hubert(*fit_arguments(tones, "fit", {"trainer": {"max_steps": 1}}))
    checkpoint = torch.load("fit/checkpoints/step-0000001.ckpt")
    named = {"class_path": "trap.Trap"}
    changes = {
        "task": {"task": "trap.Trap"},
        "mixing": {"encoder": {"mixing": named}, "settings": {"model": {"encoder": {"mixing": named}}}},
        "model": {"settings": {"model": {"objective": named}}},
        "data": {"batches": {"mask_span": named}},
        "option": {"settings": {"model": {"optimizer": {"class_path": "adam", "init_args": {"eps": named}}}}},
        "text": {"settings": {"model": {"scheduler": json.dumps({"class_path": "StepLR", "init_args": named})}}},
        "optimizer": {"settings": {"model": {"optimizer": named}}},
    }
    checkpoint["hubert"] = merged(checkpoint["hubert"], changes[place])
    checkpoint["hyper_parameters"]["_instantiator"] = "trap.make"
    torch.save(checkpoint, "bad.ckpt")
    data = [f"--data.{name}={value}" for name, value in tones.items()]
    assert "trap.Trap" in refusal("fit", "--ckpt_path=bad.ckpt", *data, "--trainer.max_steps=2")
    try:
        Task.load_from_checkpoint("bad.ckpt")
    except UserError as error:
        assert "trap.Trap" in str(error)
    assert not (home / "sprung").exists()


def test_a_wrong_name_is_one_line(tones, home):
    fit = fit_arguments(tones, "fit")
    assert "pretrain, online, ctc" in refusal(*fit, "--task=hubert")
    assert "no module mine" in refusal(*fit, "--task=mine.Mine")
    assert "has no class Mine" in refusal(*fit, "--task=json.Mine")
    assert "attention, convolution, wavlm" in refusal(*fit, "--model.encoder.mixing=conformer")
    (home / "json.py").write_text("")
    assert "Rename the file" in refusal(*fit, "--import=json.py")
    run = ["--train", tones["train"], "--valid", tones["valid"], "--out", "run", "--dry-run", "--data.min_seconds=0"]
    assert "needs no labels" in refusal("run", "base", *run, "--task=online")
    assert "filterbank" in refusal("run", "examples/best_rq.yaml", *run, "--size=base")
    (home / "scores.yaml").write_text("scored: {plain: {features: mfcc}}")
    hubert("run", "scores.yaml", *run[:4], "--out=scores", "--dry-run")
    assert "trains no model" in refusal("info", "scores")
    hubert("run", "examples/conformer.yaml", *run, "--slurm=example", "--data.batch_seconds=960")
    script = (home / "run/stages/round1.train/job.sbatch").read_text()
    assert "export HUBERT_IMPORT=conformer" in script and str(home / "examples") in script
