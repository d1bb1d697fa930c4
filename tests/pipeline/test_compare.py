"""`hubert compare`."""

import json
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml
from run_helpers import SVG, quick_runs
from support import TINY_RECIPE, fit_arguments, hubert, refusal, tone_corpus
from test_report import AWKWARD, Page

from hubert_lightning.report import plots
from hubert_lightning.runs.comparing.training import training_arm
from hubert_lightning.runs.costs import SPEED_KEY, Cost, cost_of, stage_cost, training_seconds
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import merged
from hubert_lightning.system.files import write_json
from hubert_lightning.training import attempts
from hubert_lightning.training.attempts import Attempt, read_attempts, recorded_attempt
from hubert_lightning.training.logged import read_metrics

RELEASED = Path(__file__).parents[1] / "released"
ARMS = {
    "usual": {"targets": {"features": "mfcc", "clusters": 4}},
    "short": {"targets": "usual", "data": {"mask_span": 3}},
    "seeded": {"targets": "usual", "data": {"seed": 5}},
    "finer": {"targets": {"features": "mfcc", "clusters": 6}},
}
RECIPE = merged(TINY_RECIPE, {"data": {"min_seconds": 0}, "trainer": {"max_steps": 2}}) | {"rounds": ARMS}


@pytest.fixture(scope="module")
def arms(tones, tmp_path_factory):
    home = tmp_path_factory.mktemp("arms")
    (home / "arms.yaml").write_text(yaml.safe_dump(RECIPE, sort_keys=False))
    with quick_runs(), mock.patch("hubert_lightning.report.report.layer_scores", return_value={}):
        hubert("run", home / "arms.yaml", "--train", tones["train"], "--valid", tones["valid"], "--out", home / "arms")
    return home / "arms"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compared(*folders):
    with mock.patch.object(plots, "line_plot", return_value=SVG):
        return {section["title"]: section for section in hubert("compare", *folders, "--json").json["sections"]}


def column(section, *keys):
    return {row["name"]: row[keys[0]][keys[1]] if keys[1:] else row[keys[0]] for row in section["rows"]}


def copy_with(run, folder, stage, **changes):
    """A copy of a run, but for its weights, whose record says that one stage had other settings."""
    copy = Run.open(shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints", "*.tar")))
    changed = replace(copy.stage(stage), settings=merged(copy.stage(stage).settings, changes))
    replace(copy, stages=[changed if each.name == stage else each for each in copy.stages]).save()
    return folder


def test_the_arms_of_one_run_show_what_differs_and_the_scores_that_they_logged(arms):
    section = compared(arms)["Pre-training: usual, short, seeded"]
    assert column(section, "settings") == {
        "usual": {"data.mask_span": 10, "data.seed": 0},
        "short": {"data.mask_span": 3, "data.seed": 0},
        "seeded": {"data.mask_span": 10, "data.seed": 5},
    }
    assert not section["cautions"] and set(column(section, "group").values()) == {None}
    for row in section["rows"]:
        trained, validated = read_metrics(arms / row["name"])
        assert (row["scores"]["loss"], row["scores"]["speed"]) == (validated["valid/loss"], trained[SPEED_KEY])
        assert row["state"] == "done" and 0 < row["cost"]["hours"] < 1 and not row["cost"]["is_estimate"]
    assert not compared(arms)["Runs"]["rows"][0]["cost"]["is_estimate"]


def test_the_page_needs_nothing_else_and_has_every_arms_curve_in_each_plot(arms):
    out = hubert("compare", arms / "usual", arms / "short", "--out=pages/two.html").out
    loss = f"{read_metrics(arms / 'short')[-1]['valid/loss']:.4f}"
    assert re.search(rf"^short +3 +{loss} ", out, re.MULTILINE) and "seeded" not in out and "pages/two.html" in out
    html = Path("pages/two.html").read_text()
    page = Page(html)
    assert loss in page.texts["td"] and {"Validation loss", "Training loss"} <= set(page.texts["figcaption"])
    assert html.count('<g class="arm a0"') == html.count('<g class="arm a1"') == len(page.texts["figcaption"])
    assert all(link.startswith(("#", "data:")) for link in page.links) and "script" not in page.tags


def test_scores_of_other_targets_or_other_audio_are_said_not_to_be_comparable(arms, tones, tmp_path):
    section = compared(arms / "usual", arms / "finer")["Pre-training: usual, finer"]
    assert section["cautions"] == ["These scores cannot be compared: the rows differ in their targets."]
    assert "number of units" in compared(arms)["Units: usual, finer"]["cautions"][0]

    other = dict(zip(("valid", "valid_labels"), tone_corpus(tmp_path / "other", [2], seed=9), strict=True))
    changes = {
        "first": {},
        "faster": {"model": {"optimizer": {"class_path": "SGD", "init_args": {"momentum": 0.5}}}},
        "other": {"data": other},
        "masks": {"data": {"evaluation": {"mask_span": 3}}},
    }
    for name, change in changes.items():
        hubert(*fit_arguments(tones, tmp_path / "fits" / name, {"trainer": {"max_steps": 1}}, change))
    shutil.rmtree(tmp_path / "other")
    assert len(compared("fits/first", "fits/faster", arms / "finer")["Pre-training: finer"]["rows"]) == 3
    section = compared(*(f"fits/{name}" for name in changes))["Pre-training"]
    assert column(section, "group") == {"first": "A", "faster": "A", "other": "B", "masks": "C"}
    assert "the groups differ in their validation audio, validation masks and targets" in section["cautions"][0]
    assert list(column(section, "settings", "model.optimizer.init_args.momentum").values()) == [None, 0.5, None, None]
    assert {"data.valid", "data.evaluation.mask_span", "model.optimizer"} <= set(section["rows"][0]["settings"])
    assert Path("compare.html").read_text().count(' best"') <= 4  # two scores, in the one group of two


def test_a_run_that_borrows_labels_is_set_beside_their_round(arms):
    recipe = RECIPE | {"rounds": {"own": {"targets": str(arms / "usual"), "model": {"learning_rate": 0.01}}}}
    Path("own.yaml").write_text(yaml.safe_dump(recipe))
    corpora = Run.open(arms).corpora
    with quick_runs():
        hubert("run", "own.yaml", "--train", *corpora["train"], "--valid", *corpora["valid"], "--out=borrower")
    prepares = replace(Run.open(arms).stages[0], name="prepare", kind="prepare", calls=[], outputs=[])
    lender = Run.open(copy_with(arms, Path("lender"), "usual.train"))
    replace(lender, stages=[replace(prepares, settings={"prepare": {"max_seconds": 40}}), *lender.stages]).save()
    assert "prepare.max_seconds" not in compared("lender", "borrower")["Runs"]["rows"][0]["settings"]
    section = compared(arms, "borrower")["Pre-training: usual, short, seeded, own"]
    assert section["rows"][-1]["settings"] == {"model.learning_rate": 0.01, "data.mask_span": 10, "data.seed": 0}
    assert not section["cautions"]


def test_fifty_runs_that_differ_in_one_setting_each_stay_readable(arms):
    names = ["learning_rate", "warmup_share", "weight_decay", "clip_norm", "objective"]
    for number in range(50):
        value = {"temperature": number} if number % 5 == 4 else number + 0.5
        copy_with(arms, Path(f"runs/{number:02}"), "finer.train", model={names[number % 5]: value})
    Path("runs/notes.txt").touch()
    with mock.patch.object(plots, "line_plot", return_value=SVG) as drawn:
        out = hubert("compare", *sorted(Path("runs").glob("*/finer")), "runs/notes.txt").out
    assert len({line.colour for line in drawn.call_args.args[0]}) == 50
    assert re.search(r"^05 +model.learning_rate=5.5 +\d.*^model.learning_rate +0.0005$", out, re.MULTILINE | re.DOTALL)
    assert "all 50" in out and "notes.txt is left out" in out and max(map(len, out.splitlines())) < 140

    copy_with(arms, Path("runs/all"), "finer.train", model=dict.fromkeys(names[:4], 99))
    with mock.patch.object(plots, "line_plot", return_value=SVG):
        out = hubert("compare", *sorted(Path("runs").glob("*/finer"))).out
    assert re.search(r"^model.learning_rate +0.5 +00$", out, re.MULTILINE) and "the other 40" in out


def test_unfinished_failed_and_damaged_runs_show_what_they_have(arms):
    for name in ("failed", "planned", "damaged"):
        copy_with(arms, Path(name), "finer.train")
    Path("failed/finer/model.ckpt").unlink()
    Path("failed/stages/finer.train/error.txt").write_text("The loss was not finite.")
    with Path("failed/finer/metrics.jsonl").open("a") as file:
        file.write('{"trainer/global_step": 2, "valid/loss": NaN}\n{"trainer/glo')
    for name in (*ARMS, "stages"):
        shutil.rmtree(f"planned/{name}")
    Path("damaged/run.json").write_text("{")
    sections = compared(arms, "failed", "planned", "damaged")
    assert [row["state"] for row in sections["Runs"]["rows"]] == ["done", "failed", "waiting"]
    assert sections["Runs"]["cautions"][0].endswith("failed has failed in finer.train: The loss was not finite.")
    rows = sections["Pre-training: finer"]["rows"]
    assert ["loss" in row["scores"] for row in rows] == [True, False, False]
    assert not any(row["settings"] for row in rows) and "damaged is left out" in Path("compare.html").read_text()


def test_released_runs_are_compared_without_torch_and_differ_only_where_they_do():
    for name in ("then", "now"):
        shutil.unpack_archive(RELEASED / "half-finished-0.3.0.zip", name)
    with pytest.MonkeyPatch.context() as patch, quick_runs():
        patch.chdir("now")
        shutil.rmtree("run")
        recipe = yaml.safe_load(Path("recipe.yaml").read_text())
        first = recipe | {"rounds": {"round1": recipe["rounds"]["round1"]}, "scored": {}, "finetune": None}
        Path("recipe.yaml").write_text(yaml.safe_dump(first))
        hubert("run", "recipe.yaml", "--train=train.tsv", "--valid=valid.tsv", "--out=run")
    program = "import sys; from hubert_lightning.cli import main; main(); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", program, "compare", "then/run", "now/run", "--json"]
    runs, first, second, *_ = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["sections"]
    assert column(runs, "state") == {"then/run": "stopped", "now/run": "done"}
    assert (
        set(first["rows"][0]["settings"]) - {"code"} == {"data.evaluation"} and second["rows"][0]["state"] == "stopped"
    )
    assert "validation masks" in first["cautions"][0] and "An earlier release began then/run," in first["cautions"][1]
    assert first["rows"][0]["scores"]["loss"] == pytest.approx(3.5176, abs=1e-4)
    shutil.unpack_archive(RELEASED / "format-1.zip", "first")
    assert "wer" in compared("first/run", "then/run")["Fine-tuning"]["rows"][0]["scores"]


def test_names_and_settings_stay_text(arms):
    names = [text.replace("/", "") for text in AWKWARD]
    for name, text in zip(names, AWKWARD, strict=True):
        copy_with(arms, Path(name), "finer.train", model={"<b>own</b>": text})
    compared(*(f"{name}/finer" for name in names))
    page = Page(Path("compare.html").read_text())
    assert set(names + AWKWARD) <= set(page.texts["td"]) and page.texts["li"] == names
    assert "<b>own</b>" in " ".join(page.texts["th"]) and not page.tags & {"script", "b"}


def test_a_decoders_accuracy_is_of_tokens_and_its_errors_compare_with_ctcs(tmp_path):
    logged = {"ctc": ({"symbols": "characters"}, {}), "decoder": ({"pieces": 50}, {"valid/accuracy": 0.75})}
    for task, (data, extra) in logged.items():
        row = {"trainer/global_step": 1, "valid/loss": 1.0 + len(extra), "valid/wer": 0.5, "valid/cer": 0.2} | extra
        Path(task).mkdir()
        Path(task, "metrics.jsonl").write_text(json.dumps(row))
        Path(task, "config.yaml").write_text(yaml.safe_dump({"task": task, "data": data}))
    (section,) = compared("ctc", "decoder").values()
    assert section["cautions"] == ["The rows differ in task, so compare the error rates and not the losses."]
    html = Path("compare.html").read_text()
    assert "Token accuracy" in html and "Masked" not in html and ' best"' not in html


def test_with_heads_at_several_layers_the_accuracy_is_the_deepests(tmp_path):
    settings = {"task": "pretrain", "model": {"objective": {"layers": [1, 2]}}, "data": {"valid": 0, "valid_labels": 1}}
    row = {"trainer/global_step": 1, "valid/masked_accuracy": 0.1, "valid/masked_accuracy_2": 0.6}
    assert training_arm("", "", tmp_path, settings, [row], "done", Cost()).scores["masked_accuracy"] == 0.6


def test_a_part_brings_all_its_units_and_a_folder_that_is_no_part_is_named(arms):
    run = Run.open(copy_with(arms, Path("run"), "finer.train"))
    scoring = run.stage("finer.evaluate")
    numbered = replace(scoring, calls=[scoring.calls[0] | {"folder": "finer/units1"}])
    replace(run, stages=[numbered if each == scoring else each for each in run.stages]).save()
    assert "Units: finer/units1" in compared("run/finer", "run/stages")
    assert "run/stages is left out" in Path("compare.html").read_text()


def test_work_with_no_record_is_not_credited_to_the_code_that_continues_it(arms):
    run = copy_with(arms, Path("run"), "finer.train")
    shutil.rmtree(run / "finer/attempts")
    write_json(run / "stages/code.json", attempts.installed_code())
    sections, now = compared(run, arms), attempts.code_name(attempts.installed_code())
    assert list(column(sections["Pre-training: finer"], "settings", "code").values()) == ["not recorded", now]
    assert sections["Runs"]["rows"][0]["settings"]["code"] == f"not recorded then {now}"


def test_bad_arguments_are_refused(arms, tmp_path):
    assert "nowhere does not exist" in refusal("compare", arms, "nowhere")
    assert "nothing to compare" in refusal("compare", tmp_path)
    assert "ends in .html" in refusal("compare", arms, "--out", arms / "run.json")


def test_cost_counts_ranks_for_gpu_hours_and_not_for_wall_time_and_no_wait_between_attempts(arms):
    hours = [(0, 2), (0, 2), (10, 11), (10, 11)]  # two ranks, pre-empted once
    made = [Attempt(3600 * start, 3600 * end, "old" if start < 5 else "new", "H100") for start, end in hours]
    assert cost_of(made, 0) == Cost(3, 6, ("H100",), ("old", "new"))
    assert cost_of(made, 6 * 3600) == Cost(6, 12, ("H100",), ("old", "new"), is_estimate=True)
    run = copy_with(arms, Path("run"), "finer.train")
    shutil.rmtree(run / "finer/attempts", ignore_errors=True)
    for number, attempt in enumerate(made):
        write_json(run / f"finer/attempts/{number}.json", vars(attempt))
    section = compared(run / "finer", arms / "finer")["Pre-training: finer"]
    assert section["rows"][0]["cost"] == {"hours": 3, "gpu_hours": 6, "gpu": "H100", "is_estimate": False}
    assert section["rows"][0]["settings"] == {"code": "old then new"}


def test_with_no_record_the_cost_comes_from_the_logged_speed_and_the_job_script(arms):
    rows = [{"trainer/global_step": step, SPEED_KEY: 12.0} for step in (100, 200, 300, 200, 300)]
    assert training_seconds(rows, batch_seconds=24) == 1000
    run = Run.open(copy_with(arms, Path("run"), "finer.train"))
    shutil.rmtree("run/finer/attempts", ignore_errors=True)
    Path("run/stages/finer.train/job.sbatch").write_text("#SBATCH --nodes=2\n#SBATCH --gres=gpu:a100:4\n")
    assert stage_cost(run, run.stage("finer.train"), rows) == Cost(500 / 3600, 8 * 500 / 3600, is_estimate=True)


def test_an_attempt_is_on_record_before_it_ends(tmp_path):
    with mock.patch.object(attempts, "HEARTBEAT_SECONDS", 0.01), pytest.raises(SystemExit), recorded_attempt(tmp_path):
        while not (early := read_attempts(tmp_path)):
            time.sleep(0.01)
        raise SystemExit
    (attempt,) = read_attempts(tmp_path)
    assert attempt.start < early[0].end < attempt.end and attempt.gpu is None and attempt.code[0].isdigit()
