"""`score`, `align`, `sweep`, `abx` and `probe` as parts of a recipe."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from probe_helpers import write_speech
from run_helpers import SVG, quick_runs, ran
from support import TINY, hubert, refusal

from hubert_lightning.pipeline.recipe import read_recipe
from hubert_lightning.report import plots
from hubert_lightning.runs.stages import Run

SHORT = {"data": {"batch_seconds": 2, "pack_seconds": 2}, "trainer": {"max_steps": 2, "precision": "32-true"}}
RECIPE = {
    "model": {"encoder": TINY},
    "data": SHORT["data"] | {"min_seconds": 0, "mask_span": 3},
    "trainer": SHORT["trainer"],
    "prepare": {"workers": 1},
    "rounds": {"round1": {"targets": {"features": "mfcc", "clusters": 4}}},
    "finetune": {"preset": "small-ctc", **SHORT},
    "score": {"dev": None, "test": {"source": "test.tsv"}, "again": {"against": "dev"}},
    "align": None,
    "sweep": {"clusters": 4},
    "abx": {"context": "any", "layers": {}, "own": {"units": "round1"}},
    "probe": {"preset": "quick", **SHORT, "speaker": {"valid": "heard.tsv"}},
}
RUN = ["run", "recipe.yaml", "--train", "train.tsv", "--valid", "valid.tsv", "--phones", "valid.ctm", "--json"]
DECODER = "--finetune.preset=lips-small-decoder"
MEASURED = ["score-dev", "score-test", "score-again", "align", "sweep", "abx-layers", "abx-own"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("evaluations")
    with pytest.MonkeyPatch.context() as patch, quick_runs(), mock.patch.object(plots, "to_svg", return_value=SVG):
        patch.chdir(home)
        for seed, (name, count) in enumerate((("train", 8), ("valid", 4), ("test", 2))):
            write_speech(home, name, count, seed)
        Path("heard.tsv").write_text("\n".join(Path("train.tsv").read_text().splitlines()[:3]))
        Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE, sort_keys=False))
        yield {row["units"]: row for row in hubert(*RUN, "--out=run").json}


def test_the_table_and_the_report_show_what_the_commands_give(finished):
    assert list(finished) == ["round1", "finetune", *MEASURED, "probe-speaker"]
    assert finished["score-test"]["cer"] == hubert("score", "run", "test.tsv", "--json").json["cer"]
    times = ["run/round1", "run/corpus/valid", "--phones=valid.ctm", "--json"]
    assert finished["sweep"]["layer_pnmi"] == max(row["pnmi"] for row in hubert("sweep", *times, "--clusters=4").json)
    errors = [row["across_speaker"] for row in hubert("abx", *times, "--context=any").json]
    assert finished["abx-layers"]["abx_across"] == min(errors)
    assert finished["align"]["aligned"] == 4 and Path("run/align/times.words.ctm").exists()
    assert json.loads(Path("run/score-again/result.json").read_text())["result"]["against"]["cer_difference"] == 0
    report = Path("run/report.html").read_text()
    titles = ("Error rates: score-test", "Alignment: align", "Layers: sweep", "ABX: abx-own", "Probe: probe-speaker")
    assert all(title in report for title in (*titles, "speaker bob", "Speaker accuracy", "in a paired test"))


def test_a_probes_own_validation_audio_is_left_out_of_its_training_alone(finished):
    sizes = [
        hubert("info", f"run/corpus/{name}", "--json").json["utterances"] for name in ("train", "probe-speaker-train")
    ]
    assert sizes == [8, 6] and Run.open(Path("run")).model == "finetune/model.ckpt"


def test_a_measurement_is_made_again_when_its_settings_files_or_model_change(finished):
    shutil.copytree("run", "copy")
    again = [*RUN, "--out=copy", "--abx.layers.layer=2"]
    shutil.copy("valid0.wav", "test0.wav")  # of the same size
    Path("copy/align/result.json").unlink()  # as if it had been cut short
    result = hubert(*again)
    assert ran(result) == ["score-test", "align", "abx-layers"] and list(
        Path("copy/set-aside").glob("*/align/times.ctm")
    )
    assert next(row for row in result.json if row["units"] == "abx-layers")["layer"] == 2
    sections = {each["title"]: each for each in hubert("compare", "run", "copy", "--json").json["sections"]}
    assert "differ in their audio" in sections["Error rates: score-test"]["cautions"][0]
    assert not sections["Error rates: score-dev"]["cautions"]
    Path("copy/round1/model.ckpt").unlink()
    outdated = {row["stage"] for row in hubert("status", "copy", "--json").json if row["state"] == "outdated"}
    assert outdated == {"finetune", *MEASURED, "probe-speaker.train", "report"} - {"abx-own"}


def test_a_comparison_tells_the_models_apart_that_two_runs_were_given(finished):
    Path("given.yaml").write_text("sweep: {}")
    for name in ("round1", "finetune"):
        hubert("run", "given.yaml", *RUN[2:], f"--teacher=run/{name}", f"--out=given/{name}", "--dry-run")
    rows = hubert("compare", "given/round1", "given/finetune", "--json").json["sections"][-1]["rows"]
    assert [row["settings"]["model"].split()[0] for row in rows] == ["round1", "finetune"]


def test_on_slurm_a_measurement_goes_where_the_site_clusters(finished):
    site = {"partition": "cpu", "gpus": 1, "stages": {"cluster": {"partition": "gpu"}, "train": {"partition": "gpu"}}}
    Path("site.yaml").write_text(yaml.safe_dump(site))
    plan = hubert(*RUN, "--out=queued", "--slurm=site.yaml", "--dry-run", "--score.test.source=heard.tsv")
    assert "trains on 2 files of the audio that score-test scores" in plan.json["cautions"][0]
    for stage in ("abx-own", "probe-speaker.train"):
        script = Path(f"queued/stages/{stage}/job.sbatch").read_text()
        assert "--partition=gpu" in script and "--gres=gpu:1" in script and f"queued {stage}" in script


def test_an_entry_that_a_flag_adds_leaves_the_recipes_own_alone():
    probes = read_recipe("probe", {"probe": {"speaker": {"preset": "quick"}}}).probes
    assert {name: each.task for name, each in probes.items()} == {"probe": "asr", "probe-speaker": "speaker"}
    recipe = read_recipe("probe", {"probe": None, "abx": {}})
    assert not recipe.probes and list(recipe.measures) == ["abx"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--abx.layers.layer=3", "abx.layers: The model has no layer 3"),
        ("--abx.own.units=final", "no units final"),
        ("--abx.layers.source=test.tsv", "ABX needs phone times"),
        ("--abx.layers.phones=test.ctm", "has no phone times"),
        ("--sweep.minuets=3", "unknown setting minuets"),
        ("--sweep.minutes=many", "minutes"),
        ("--score.dev.beam=5", "Give --lm too"),
        ("--score.dev.length_penalty=1", "Only a model with a decoder"),
        ("--score.dev.model=round1", "has no recognition head"),
        ("--score.dev.against=lost.jsonl", "is not a file"),
        ("--probe.mine.preset=quick", "needs a `task`"),
        ("--score.other=null", "no score.other to remove"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(finished, flag, words):
    assert words in refusal(*RUN, "--out=refused", flag) and not Path("refused").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "align: finetune has a decoder, which gives no times"),
        (["--score.dev.ctc_weight=0.3"], "score.dev: finetune has no CTC head"),
        (["--score.dev.length_penalty=2", "--finetune.model.search.beam=1"], "no choice of lengths"),
    ],
)
def test_what_a_decoder_cannot_do_is_refused_before_it_is_trained(finished, flags, words):
    assert words in refusal(*RUN, "--out=refused", DECODER, *flags) and not Path("refused").exists()


def test_a_decoder_with_a_ctc_head_is_scored_with_it_and_the_report_names_its_search(finished):
    shutil.copytree("run", "joint")
    others = [f"--{name}=null" for name in ("align", "score.test", "score.again")]
    search = ["--finetune.model.ctc_weight=0.5", "--score.dev.ctc_weight=0.3", "--score.dev.beam=2"]
    hubert(*RUN, "--out=joint", "--redo", "finetune", DECODER, *others, *search)
    assert (
        "The decoder searches with a beam of 2, and CTC has a weight of 0.3." in Path("joint/report.html").read_text()
    )
