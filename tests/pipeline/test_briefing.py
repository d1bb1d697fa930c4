"""What a run says of its audio before it starts, and refuses."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from run_helpers import quick_runs
from support import TINY_RECIPE, hubert, refusal, write_corpus

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.pipeline.execute import execute
from hubert_lightning.prepare import catalog
from hubert_lightning.runs.stages import Run

RNG = np.random.default_rng(0)


def write(folder, seconds, count=1, text=None, rate=16000, name="clip"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        soundfile.write(f"{folder}/{name}{number}.wav", RNG.normal(0, 0.1, round(seconds * rate)), rate)
        if text:
            Path(f"{folder}/{name}{number}.txt").write_text(text)


def command(train, *options, recipe="tiny.yaml", valid="valid", out="run"):
    return ["run", recipe, "--train", train, "--valid", valid, "--out", out, "--prepare.workers=1", "--json", *options]


def options_in(message):
    return re.findall(r"--[\w.]+=\d+(?:\.\d+)?", message)


def prepared_ids(name, out="run"):
    run = Run.open(Path(out))
    for stage in (stage for stage in run.stages if stage.kind == "prepare"):
        execute(run, stage)
    return sorted(entry["id"] for entry in Corpus(f"{out}/corpus/{name}").metadata())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(yaml.safe_dump(TINY_RECIPE))
    write("valid", 2.5, text="a b")
    with quick_runs():
        yield


@pytest.mark.parametrize("form", ["source", "sampled", "corpus"])
def test_short_clips_beside_long_noise_are_refused_before_anything_runs(form, monkeypatch):
    write("train", 0.8, 200, rate=1000)
    write("train", 120, 2, rate=1000, name="noise")
    if form == "sampled":
        monkeypatch.setattr(catalog, "MEASURED_FILES", 40)
    if form == "corpus":
        hubert("prepare", "train", "corpus", "--workers=1", "--max-seconds=4")
    source = "corpus" if form == "corpus" else "train"
    message = refusal(*command(source))
    assert re.search(r"round1.train would leave out 99% of the files and (39|4\d)% of the hours", message)
    assert "shorter than data.min_seconds" in message and not Path("run").exists()
    row = hubert(*command(source, *options_in(message), "--dry-run")).json["training"]["round2.train"]
    assert (row["hours"], row["passes"]) == pytest.approx((400 / 3600, 4 * 12 / 400), rel=0.02)


def test_clips_that_are_all_too_short_get_no_estimate():
    write("train", 0.8, 3)
    assert "100% of the files and 100% of the hours" in refusal(*command("train", "--dry-run", recipe="base"))


def test_too_many_passes_are_named_with_a_recipe_that_fits():
    write("train", 30, rate=1000)
    for number in range(1, 90):
        Path(f"train/{number}.wav").symlink_to("clip0.wav")
    result = hubert(*command("train", "--dry-run", recipe="base"))
    (caution,) = result.json["cautions"]
    assert "674,074 passes over 45.0 min" in caution and "`small-hour`" in caution and caution in result.err
    assert "cautions" not in hubert(*command("train", "--dry-run", recipe="small-hour")).json
    assert "cautions" not in hubert(*command("train", "--dry-run", *options_in(caution), recipe="base")).json


@pytest.mark.parametrize("form", ["source", "corpus"])
def test_validation_audio_is_left_out_of_training_and_said(form):
    write("all", 2.5, 4)
    write("all", 1, name="short")
    write("all/dev", 2.5, 2, name="dev")
    if form == "corpus":
        hubert("prepare", "all", "corpus", "--workers=1")
    arguments = command("all" if form == "source" else "corpus", "--rounds.round2=null", valid="all/dev")
    said = hubert(*arguments).err.partition("[1/")[0]
    reasons = "1 file (1.0 s) shorter than data.min_seconds; 2 files (5.0 s) also validation audio"
    assert f"round1.train trains on 10.0 s, in 4.8 passes. Left out: {reasons}." in said
    assert reasons in Path("run/report.html").read_text()
    assert prepared_ids("train") == ["clip0", "clip1", "clip2", "clip3", "short0"]
    for train in (arguments[3], "run/corpus/train"):
        hubert(*command(train, "--rounds.round2=null", "--dry-run", valid="run/corpus/valid"))
    assert "All of the train audio is validation audio" in refusal(*command("all/dev", valid="all", out="other"))


def test_fine_tunings_validation_audio_is_left_out_too():
    write("all", 2.5, 2, "a b")
    write("all/dev", 2.5, 1, "a b", name="dev")
    tune = ["--finetune.preset=small-ctc", "--finetune.valid=all/dev", "--dry-run"]
    hubert(*command("all", *tune, "--finetune.train=all"))
    assert prepared_ids("train") == prepared_ids("transcribed") == ["clip0", "clip1"]

    hubert(*command("all", "--dry-run", out="begun"))
    assert prepared_ids("train", "begun") == ["clip0", "clip1", "dev0"]
    forecast = hubert(*command("all", *tune, out="begun")).json
    assert "round1.train trains on 1 file of validation audio" in forecast["cautions"][0]
    assert forecast["training"]["finetune"]["hours"] == pytest.approx(5 / 3600)


def test_fine_tuning_counts_what_its_data_module_leaves_out():
    texts, seconds = ["a", "b", "ab", "ba", "", "aa" * 20, "a"], [1, 2, 3, 3.5, 1.1, 1.2, 5]
    corpus = write_corpus(Path("corpus"), [[RNG.normal(0, 0.1, round(s * 16000)) for s in seconds]], texts)
    tune = ["--finetune.preset=small-ctc", f"--finetune.train={corpus}", "--finetune.data.batch_seconds=8", "--dry-run"]
    row = hubert(*command(corpus, *tune, "--finetune.data.pack_seconds=4")).json["training"]["finetune"]
    data = TranscriptData(train=corpus, batch_seconds=8, pack_seconds=4)
    assert row["hours"] * 3600 == pytest.approx(np.array(seconds)[data.trainable(Corpus(corpus))].sum()) == 9.5
    assert row["left_out"].count("1 file ") == 3
    message = refusal(*command(corpus, *tune, "--finetune.data.pack_seconds=2"))
    assert "longer than data.pack_seconds" in message
    assert hubert(*command(corpus, *tune, *options_in(message))).json["training"]["finetune"]["hours"] > row["hours"]


@pytest.mark.parametrize("preset", ["--finetune.preset=small-ctc", "--finetune.preset=lips-small-decoder"])
def test_validation_audio_that_fine_tuning_cannot_score_is_refused_first(preset):
    write("train", 2.5, 2, "a b")
    shutil.rmtree("valid")
    write("valid", 70, text="a b", rate=1000)
    message = refusal(*command("train", preset))
    assert "an utterance of 70 s" in message
    hubert(*command("train", preset, "--dry-run", *options_in(message)))
    assert json.loads(Path("run/run.json").read_text())["stages"][-2]["settings"]["data"]["pack_seconds"] == 70


def test_a_dry_run_says_each_thing_once():
    write("train", 2.5)
    words = [word for word in command("train", "--dry-run", "--slurm=example", recipe="base") if word != "--json"]
    result = hubert(*words)
    assert "round1.train trains on" in result.err and "passes over" in result.err and "passes" not in result.out
    assert re.search(r"^round1.train +\d+\.\d+$", result.out, re.MULTILINE) and "sbatch" not in result.out
    assert result.out.endswith(f"The job scripts are in {Path('run/stages').resolve()}\n")
