"""Real wandb, offline."""

import json
import struct

import pytest
import yaml
from support import TINY_RECIPE, fit_arguments, hubert, spy
from wandb.proto.wandb_internal_pb2 import Record

from hubert_lightning.training.dashboard import BARS, CURVES, workspace
from hubert_lightning.training.tracking import WandbConfig, read_metrics

BLOCK, HEADER = 32_768, 7


@pytest.fixture(autouse=True)
def no_login(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def records(folder, kind):
    for path in sorted(folder.rglob("offline-run-*/*.wandb")):
        data, place, pending = path.read_bytes(), HEADER, b""
        while place + HEADER <= len(data):
            if BLOCK - place % BLOCK < HEADER:
                place += BLOCK - place % BLOCK
                continue
            _, length, part = struct.unpack_from("<IHB", data, place)
            pending, place = pending + data[place + HEADER : place + HEADER + length], place + HEADER + length
            if part in (1, 4):
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def history(folder):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in records(folder, "history")
    ]


def test_the_mode_follows_the_login(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    assert WandbConfig().resolved_mode() == "offline"
    (tmp_path / "NETRC").write_text("machine api.wandb.ai login user password none\n")
    assert WandbConfig().resolved_mode() == "online"


def test_restarts_keep_one_id_and_lose_no_point(tones, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")  # as on a compute node with no login
    for step in (1, 3, 99):
        settings = {"trainer": {"max_steps": 6, "callbacks": [spy("Interrupt", step=step, name="SIGTERM")]}}
        assert "wandb sync" in hubert(*fit_arguments(tones, tmp_path / "fit", settings), fails=step < 6).err
    assert len({run.run_id for run in records(tmp_path, "run")}) == 1
    for rows in (history(tmp_path), read_metrics(tmp_path / "fit")):
        assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4, 5, 6]
    assert not list(records(tmp_path, "artifact")) and not any("valid/audio" in row for row in history(tmp_path))


def test_audio_and_weights_go_only_on_request(tones, tmp_path):
    hubert(
        *fit_arguments(tones, tmp_path / "fit", {"trainer": {"wandb": {"upload_model": True, "upload_audio": True}}})
    )
    assert [artifact.type for artifact in records(tmp_path, "artifact")] == ["model"]
    assert any("valid/audio" in row for row in history(tmp_path))


def test_every_panel_of_the_dashboard_is_logged_by_a_run(speech, tmp_path):
    recipe = TINY_RECIPE | {"finetune": {"preset": "small-ctc", "trainer": {"max_steps": 2}}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    sources = ["--train", speech / "valid", "--valid", speech / "valid", "--phones", speech / "valid.phones.ctm"]
    hubert("run", tmp_path / "tiny.yaml", *sources, "--out", tmp_path / "run", "--prepare.workers=1")
    panels = [keys for section in CURVES.values() for keys in section.values()] + list(BARS.values())
    logged = {key for row in history(tmp_path) for key in row}
    assert {key for keys in panels for key in keys} | {"valid/transcripts"} <= logged
    assert sum(len(section.panels) for section in workspace("team", "project").sections) == len(panels)

    runs = {run.run_id: run for run in records(tmp_path, "run")}.values()
    stages = [row["stage"] for row in hubert("status", tmp_path / "run", "--json").json if row["stage"] != "report"]
    assert sorted(run.display_name for run in runs) == sorted(stages) and len({run.run_group for run in runs}) == 1
    uploads = [artifact for artifact in records(tmp_path, "artifact") if artifact.type != "run_table"]
    assert [entry.path for artifact in uploads for entry in artifact.manifest.contents] == ["centroids-units.npy"] * 2
