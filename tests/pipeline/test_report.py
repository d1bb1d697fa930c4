import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from support import TINY_RECIPE, hubert, refusal

from hubert_lightning.evaluation import layers
from hubert_lightning.report import plots
from hubert_lightning.report.curves import read_curves, training_plots
from hubert_lightning.report.layer_scores import _symbols
from hubert_lightning.report.quality import quality_section
from hubert_lightning.report.report import report
from hubert_lightning.report.spectrogram import Tier, spectrogram
from hubert_lightning.runs.stages import Run
from hubert_lightning.runs.usage import Lengths, Usage
from hubert_lightning.settings.reading import merged

AWKWARD = ["<script>x</script>", "$x$", "$\\oops{$", "ʃː", "你好", "a&amp;b"]
CHANGES = {
    "rounds": {
        "round1": {"targets": [{"features": "mfcc", "clusters": 2}, {"features": "mfcc", "clusters": 8}]},
        "round2": {"targets": {"layer": "best", "standardize": True}},
    },
    "finetune": {"preset": "small-ctc", "trainer": {"max_steps": 2}, "data": {"batch_seconds": 20, "pack_seconds": 20}},
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], {}
        self.feed(html)
        self.text = " ".join(text for texts in self.texts.values() for text in texts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.lasttag, []).append(data)


def reported(folder):
    return Page(report(folder).read_text())


@pytest.fixture(scope="module")
def finished(speech, tmp_path_factory):
    home = tmp_path_factory.mktemp("report")
    (home / "tiny.yaml").write_text(yaml.safe_dump(merged(TINY_RECIPE, CHANGES)))
    sources = [
        "--train",
        min((speech / "train").iterdir()),
        "--valid",
        speech / "valid",
        "--phones",
        speech / "valid.phones.ctm",
    ]
    rows = hubert("run", home / "tiny.yaml", *sources, "--out", home / "run", "--prepare.workers=1", "--json").json
    return home / "run", rows


@pytest.fixture
def moved(finished, tmp_path):
    return Run.open(shutil.copytree(finished[0], tmp_path / "run"))


@pytest.fixture
def sweep(finished):
    with mock.patch.object(layers, "sweep", return_value=[{"layer": 1, "pnmi": 0.5, "phone_purity": 0.5}]) as spy:
        yield spy


@pytest.fixture
def undrawn():
    """Drawing takes most of a report's time."""
    with mock.patch("matplotlib.figure.Figure.savefig", lambda _, out, **__: out.write("<svg></svg>")):
        yield


def test_a_run_ends_with_a_whole_page_that_needs_nothing_else(finished):
    folder, rows = finished
    html = (folder / "report.html").read_text()
    page = Page(html)
    assert {f"{rows[0]['pnmi']:.3f}", f"{rows[-1]['wer']:.1%}"} <= set(page.texts["td"])
    assert json.loads((folder / "finetune/valid-transcripts.json").read_text())[0]["reference"] in page.texts["td"]
    captions = page.texts["figcaption"]
    assert {"Masked accuracy on units2", "Validation errors", "PNMI of each model's layers"} <= set(captions)
    assert captions.count("Loss") == 3 and captions.count("round1/units2") == 2  # its map and its usage
    assert {"commonest unit", "phones", "kHz", "CER"} <= set(page.texts["text"])
    assert all(link.startswith(("#", "data:")) for link in page.links) and not re.search(r"url\((?!#)|@import", html)
    assert "script" not in page.tags and 'class="notice"' not in html


def test_only_models_that_the_run_did_not_sweep_are_swept(finished):
    (kept,) = finished[0].glob("*/layer-sweep.json")
    stored = json.loads(kept.read_text())
    assert kept.parent.name == "round2" and stored["settings"]["standardize"] and len(stored["layers"]) == 2


def test_a_moved_run_gives_the_same_bytes_without_sweeping(finished, moved, sweep):
    (moved.folder / "report.html").unlink()
    path = Path(hubert("report", moved.folder).out.strip())
    assert path.read_bytes() == (finished[0] / "report.html").read_bytes() and not sweep.called


def test_new_phone_times_are_swept_again_once(moved, sweep, undrawn, tmp_path):
    (tmp_path / "fewer.ctm").write_text("\n".join(Path(moved.phones).read_text().splitlines()[:-5]))
    replace(moved, phones=str(tmp_path / "fewer.ctm")).save()
    assert "phone times have changed" in reported(moved.folder).text
    report(moved.folder)
    assert [Path(call.args[0]).parent.name for call in sweep.call_args_list] == ["round1", "round2"]


def test_phone_times_that_have_gone_cost_only_the_maps(moved, sweep, undrawn, tmp_path):
    replace(moved, phones=str(tmp_path / "gone.ctm")).save()
    page = reported(moved.folder)
    assert "gone.ctm has gone" in page.text and "Units and phones" not in page.texts["h2"] and not sweep.called
    assert "PNMI of each model's layers" in page.texts["figcaption"] and "An utterance" in page.texts["h2"]


def test_a_moved_demo_keeps_its_phones_and_says_that_it_is_synthetic(moved, undrawn, tmp_path):
    shutil.copy(moved.phones, moved.folder / "own.ctm")
    replace(moved, recipe="demo", phones=str(tmp_path / "old" / "own.ctm")).save()
    page = reported(moved.folder)
    assert "speech is synthetic" in page.text and "Units and phones" in page.texts["h2"]


def test_an_unfinished_run_without_phones_shows_what_it_has(moved, undrawn):
    replace(moved, phones=None).save()
    for name in ("round2", "finetune"):
        shutil.rmtree(moved.folder / name)
    (moved.folder / "round1/model.ckpt").unlink()
    page = reported(moved.folder)
    assert "Stages left: round1.train, round2.cluster" in page.text and "no phone times" in page.text
    assert page.texts["h2"][-2:] == ["Pre-training: round1", "Unit usage"]
    for name in ("round1", "corpus"):
        shutil.rmtree(moved.folder / name)
    assert "h2" not in reported(moved.folder).tags


def test_a_run_that_only_fine_tunes_keeps_its_transcripts_as_text(moved, undrawn, tmp_path):
    replace(moved, phones=None, stages=[moved.stage("finetune")]).save()
    rows = [dict.fromkeys(("id", "reference", "hypothesis"), text) for text in AWKWARD]
    (moved.folder / "finetune/valid-transcripts.json").write_text(json.dumps(rows))
    page = reported(moved.folder.rename(tmp_path / "<script>你好"))
    assert page.texts["h2"] == ["Results", "Training audio", "An utterance", "Fine-tuning"] and page.texts["h1"] == [
        "<script>你好"
    ]
    assert set(AWKWARD) <= set(page.texts["td"]) and "script" not in page.tags


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_names_stay_text_in_every_plot():
    spans = [(number / 10, (number + 1) / 10, text) for number, text in enumerate(AWKWARD)]
    for svg in (
        plots.phone_map(np.random.default_rng(0).integers(3, size=(len(AWKWARD), 2000)), AWKWARD),
        plots.bar_plot(dict.fromkeys(AWKWARD, 0.5), "PNMI"),
        plots.line_plot([plots.Line(name, {1: 0.5}) for name in AWKWARD], "layer"),
        spectrogram(np.zeros(10_000, "f4"), [Tier("phones", spans, ("white", "grey"))]),
    ):
        page = Page(svg)
        assert set(AWKWARD) <= set(page.texts["text"]) and "script" not in page.tags


def test_the_map_is_a_staircase_of_the_phones_and_units_in_use():
    joint = np.array([[5, 0, 0, 1, 0], [0, 0, 0, 0, 0], [1, 9, 0, 4, 2], [4, 1, 0, 3, 0]])
    phones, units = plots.diagonal_order(joint)
    assert phones.tolist() == [2, 0, 3] and units.tolist() == [4, 1, 3, 0]


def test_a_run_of_one_unit_is_one_box():
    assert Tier.of_units("", np.array([0, 0, 7, 0]), 50).spans == [(0, 0.04, "0"), (0.04, 0.06, "7"), (0.06, 0.08, "0")]


def test_replayed_steps_count_once(tmp_path):
    logged = [(1, 5.0), (2, 4.0), (3, 3.0), (2, 4.5), (3, 3.5), (4, float("nan"))]
    lines = [json.dumps({"trainer/global_step": step, "train/loss": loss}) for step, loss in logged]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"trainer/glo']))
    assert read_curves(tmp_path)["train/loss"] == {1: 5.0, 2: 4.5, 3: 3.5}


def test_pnmi_is_compared_only_at_equal_numbers_of_units():
    sets = {"round1": (1000, 0.51), "round2": (200, 0.52), "round3": (200, 0.53), "final": (100, 0.54)}
    rows = [{"units": name, "clusters": count, "pnmi": pnmi} for name, (count, pnmi) in sets.items()]
    models = {
        "round1": [{"layer": 1, "pnmi": 0.41}, {"layer": 2, "pnmi": 0.3}],
        "round2": [{"layer": 1, "pnmi": 0.2}, {"layer": 2, "pnmi": 0.42}],
    }
    with mock.patch.object(plots, "bar_plot", return_value="") as bars:
        captions = Page(quality_section(rows, models)).texts["figcaption"]
    assert [call.args[0] for call in bars.call_args_list] == [
        {"round1, layer 1": 0.41, "round2, layer 2": 0.42},
        {"round2": 0.52, "round3": 0.53},
    ]
    assert captions[:2] == ["PNMI of each model's best layer, with 100 units", "PNMI of the sets of 200 units"]


def test_with_no_phone_times_transcripts_choose_the_layer_and_later_ones_leave_it(speech, tmp_path, undrawn):
    recipe = merged(TINY_RECIPE, {"rounds": {"round2": {"targets": {"layer": "best"}}}, "trainer": {"max_steps": 1}})
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    sources = ["--train", min((speech / "train").iterdir()), "--valid", speech / "valid"]
    command = ["run", tmp_path / "tiny.yaml", *sources, "--out", tmp_path / "run", "--prepare.workers=1", "--json"]
    assert "`layer: best` in round2" in refusal(*command, "--prepare.transcripts=false")
    rows = hubert(*command).json
    swept = json.loads((tmp_path / "run/round2/units/layers.json").read_text())
    assert [row["layer"] for row in swept if row["best"]] == [rows[1]["layer"]]
    captions = Page((tmp_path / "run/report.html").read_text()).texts["figcaption"]
    assert {"Symbol NMI of each model's layers", "Probe loss of each model's layers"} <= set(captions)
    assert [path.parent.name for path in tmp_path.glob("run/*/layer-sweep.json")] == ["round2"]

    scored = hubert(*command, "--phones", speech / "valid.phones.ctm")
    assert scored.json[1]["layer"] == rows[1]["layer"] and scored.json[1]["pnmi"] > 0
    assert "] round2.cluster" not in scored.err
    assert "PNMI of each model's layers" in Page((tmp_path / "run/report.html").read_text()).texts["figcaption"]


def test_effective_ranks_come_with_their_limit(undrawn):
    page = Page(quality_section([], {"round1": [{"layer": 1, "effective_rank": 9.0}]}))
    assert page.texts["figcaption"] == ["Effective rank of each model's layers"]
    assert "does not say which layer is best" in page.text and "PNMI" not in page.text


def test_another_folder_is_refused(tmp_path):
    assert "is not a run" in refusal("report", tmp_path)


def test_a_decoder_is_reported_as_ctc_is_with_the_accuracy_of_its_tokens(moved, undrawn):
    finetune = moved.stage("finetune")
    finetune.calls[0]["task"], finetune.settings["data"]["pieces"] = "decoder", 50
    del finetune.settings["data"]["symbols"]
    assert _symbols(moved) == "characters"
    corpus = Lengths(np.full(2, 16_000), np.ones(2), np.ones(2), 2, lambda: ["some words", None])
    assert Usage(finetune, [corpus]).reasons == "1 file (1.0 s) with no transcript"
    with (moved.folder / "finetune/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"trainer/global_step": 2, "train/accuracy": 0.5, "valid/accuracy": 0.4}))
    captions = list(training_plots(moved.folder / "finetune", ["its own"]))
    assert captions == ["Loss", "Token accuracy", "Validation errors", "Gradient norm"]


@pytest.mark.parametrize(("streams", "said"), [("both", "audio and lips together"), ("lips", "the lips alone")])
def test_an_audio_visual_recognisers_errors_say_what_it_was_given(moved, undrawn, streams, said):
    replace(moved, phones=None, stages=[moved.stage("finetune")]).save()
    config = {"model": {"encoder": {"frontend": "audio-visual", "streams": streams}}}
    (moved.folder / "finetune/config.yaml").write_text(yaml.safe_dump(config))
    assert reported(moved.folder).text.count(said) == 2


def test_mouths_are_drawn_under_the_spectrogram():
    svg = spectrogram(np.zeros(10_000, "f4"), [], np.zeros((15, 96, 96), "u1"))
    assert "lips" in Page(svg).texts["text"] and svg.count("<image") == 2
