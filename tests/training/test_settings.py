"""Each setting of `hubert fit` takes effect or is refused, and config.yaml says what ran."""

import json
import zlib

import numpy as np
import pytest
import torch
import yaml
from probe_helpers import write_speech
from support import TINY, TINY_LIPS, fit_arguments, hubert, refusal, tone_audio, weights, write_corpus, write_labels

from hubert_lightning.errors import UserError
from hubert_lightning.fit.parsing import parse_fit_settings
from hubert_lightning.frames import count_frames
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import SHIPPED, leaves, merged, read_settings
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.tasks import TASKS
from hubert_lightning.tasks.recognition import frozen_steps
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.refused import REFUSED

# These change no result, and the tests named show what they do instead.
ELSEWHERE = {
    "test_passes.py": ["model.compile", "data.packs_at_once", "trainer.limit_val_batches"],
    "test_encoder.py": ["model.recompute"],
    "test_ranks.py": ["data.workers", "data.test", "data.test_labels", "trainer.devices", "trainer.num_nodes"],
    "test_interruption.py": ["trainer.checkpoints", "trainer.callbacks", "trainer.default_root_dir"],
    "test_tracking.py": ["trainer.wandb", "trainer.logger"],
    "test_batches.py": ["data.train", "data.valid", "data.train_labels", "data.valid_labels", "data.sampling"],
    "test_autoencoder_fit.py": ["model.schedule"],
    "test_fit.py": ["model.init_from"],
    "test_plain_lightning.py": ["model.scheduler"],
    "test_decoder_commands.py": ["model.search"],
    "this file": ["trainer.profiler", "trainer.strategy", "trainer.enable_model_summary"],
    "Lightning's own": [
        f"trainer.{name}"
        for name in (
            *("accelerator", "plugins", "benchmark", "deterministic", "detect_anomaly", "inference_mode"),
            *("enable_progress_bar", "enable_autolog_hparams", "num_sanity_val_steps"),
            *("limit_test_batches", "limit_predict_batches"),
        )
    ],
}
# A flag is turned over, a whole number doubled and any other halved, unless it has a value here.
OTHER_VALUES = {
    "frontend": "filterbank",
    "joined_frames": 4,
    "streams": "lips",
    "conv_norm": "layer",
    "mixing": "convolution",
    "head": "linear",
    "objective.layers": [2, 1],
    "optimizer": "muon",
    "warmup_share": 0.9,
    "hold_share": 0,
    "video_mask_probability": 2,
    "pool_seconds": 4,
    "symbols": "phones",
    "video_shrink": 2,
    "standardize_eps": 0.1,
    "layer_drop": 0.6,
    "clip_norm": 1e-3,
    "min_seconds": 1.2,
    "batch_seconds": 8,
    "pack_seconds": 1,
    "freeze_steps": 0,
    "freeze_share": 0,
    "model.frontend_grad_scale": 0.5,
    "precision": "64-true",
    "gradient_clip_val": 1e-3,
    "gradient_clip_algorithm": "value",
    "val_check_interval": 1,
    "max_time": "00:01:00:00",
    "model_registry": "somewhere",
    "both_probability": 0.05,
    "audio_probability": 0.05,
    "output_context": 0,
    "model.heads": "last",
    "ramp": "linear",
    "final_decay": 0.6,
    "codebook_decay": 0.1,
    "learning_rates": [0.1],
    "pieces": 8,
    "evaluation.crop_seconds": 0.8,
    "validation_beam": 30,
}


@pytest.fixture(scope="module")
def starts(tones, talking, tmp_path_factory):
    """By task, settings under which as many others as possible apply."""
    folder, rng = tmp_path_factory.mktemp("starts"), np.random.default_rng(0)
    letters = [rng.integers(4, size=rng.integers(2, 5)) for _ in range(8)]
    spoken = write_corpus(folder / "spoken", [[tone_audio(n.repeat(12), rng) for n in letters]], ["Aa, cd"] * 8)
    seen = prepare(talking / "valid.tsv", folder / "seen", video=True, workers=1)
    labels = write_labels(
        folder / "labels", seen.location, [np.arange(n) % 4 for n in count_frames(seen.num_samples)], 4
    )
    voices = prepare(write_speech(folder, "voices", 2, seed=0), folder / "voices", workers=1)
    masks = {"warp_frames": 2, "time_masks": 1, "time_mask_frames": 4, "channel_masks": 1, "channel_mask_width": 4}
    decoder = {"layers": 1, "width": 8, "heads": 1, "ffn_width": 8}
    noisy = {name: {"probability": 0.9} for name in ("noise", "overlap")}
    packs = {"batch_seconds": 4, "pack_seconds": 2}
    units = packs | {"crop_seconds": 1.6, "min_seconds": 0, "mask_span": 2}
    return {
        "pretrain": {
            "model": {"encoder": TINY | {"standardize_audio": True}},
            "data": tones | units | noisy,
        },
        "lips": {
            "model": {"encoder": TINY_LIPS},
            "data": {"train": seen.location, "train_labels": labels, "masking": "inputs"} | units,
        },
        "online": {
            "task": "online",
            "model": {"encoder": TINY, "codebooks": 1, "codewords": 8, "teacher": {"decay": 0.5, "ramp_share": 0.5}},
            "data": {"train": spoken} | units,
        },
        "ctc": {
            "task": "ctc",
            "model": {"encoder": TINY, "channel_mask_span": 2, "weight_decay": 0.1, "warmup_share": 0.5},
            "data": {"train": spoken, "valid": spoken, "mask_span": 2} | packs,
        },
        "decoder": {
            "task": "decoder",
            "model": {"encoder": TINY, "decoder": decoder, "ctc_weight": 0.2, "channel_mask_span": 2},
            "data": {"train": spoken, "valid": spoken} | packs,
        },
        "autoencoder": {
            "task": "autoencoder",
            "model": {"encoder": {"width": 4, "bottleneck": 2, "layers": 1}},
            "trainer": {"max_steps": 6},
            "data": {"train": spoken, "valid": spoken, "pool_seconds": 2, "epoch_steps": 1} | packs,
        },
        "ctc-probe": {
            "task": "ctc-probe",
            "model": {"encoder": TINY, "learning_rates": [0.01], "lstm_layers": 1, "lstm_width": 2, "augment": masks},
            "data": {"train": spoken} | packs,
        },
        "speaker-probe": {
            "task": "speaker-probe",
            "model": {"encoder": TINY, "learning_rates": [0.01]},
            "data": {"train": voices.location, "crop_seconds": 0.4} | packs,
        },
        "sounds": spoken,
    }


def other_value(name, value, sounds):
    for key in (name, name.partition(".")[2], name.rpartition(".")[2]):
        if key in OTHER_VALUES:
            return OTHER_VALUES[key]
    if name == "data.masking":
        return "inputs" if value == "features" else "features"
    if name.endswith(".corpus"):
        return sounds
    if name.removeprefix("trainer.") in REFUSED and not isinstance(value, bool):
        return 3
    if isinstance(value, bool):
        return not value
    assert isinstance(value, int | float), f"Give {name} another value in OTHER_VALUES, or list it in ELSEWHERE."
    return (2 * value or 1) if isinstance(value, int) else (value / 2 or 0.2)


def outcome(settings, folder, *flags):
    """A digest of the weights and the scores, or the refusal."""
    arguments = ["fit", f"--config={json.dumps(settings)}", f"--trainer.default_root_dir={folder}", *flags]
    try:
        hubert(*arguments)
    except AssertionError as failure:
        return str(failure).partition("error: ")[2].splitlines()[0]
    rows = [[row[name] for name in row if "speed/" not in name] for row in read_metrics(folder)]
    tensors = weights(folder / "model.ckpt").values() if (folder / "model.ckpt").exists() else ()
    return zlib.crc32(json.dumps(rows).encode() + b"".join(each.numpy().tobytes() for each in tensors))


@pytest.mark.parametrize(
    "start", ["pretrain", "lips", "online", "ctc", "decoder", "autoencoder", "ctc-probe", "speaker-probe"]
)
def test_every_setting_changes_the_result_or_is_refused_by_name(starts, tmp_path, start):
    trainer = {"max_steps": 4, "precision": "32-true", "log_every_n_steps": 2, "wandb": {"mode": "disabled"}}
    settings = merged({"trainer": trainer}, starts[start])
    names = dict(
        leaves({key: value for key, value in parse_fit_settings(settings, start).as_dict().items() if key != "task"})
    )
    assert set(TASKS) == {each.get("task", "pretrain") for each in starts.values() if isinstance(each, dict)}
    passed_over = [name for listed in ELSEWHERE.values() for name in listed]
    if start != "pretrain":  # what all tasks share is tried once
        passed_over += ["data.noise", "data.overlap", *(name for name in names if name.startswith("trainer."))]
    if start == "lips":
        own = ("resnet", "video", "still", "streams", "masking", "both_", "audio_", "conv_", "standardize")
        passed_over += [name for name in names if not any(word in name for word in own)]
    if start == "online":
        passed_over += [
            name for name in names if name.startswith(("data.", "model.encoder.")) and "layer_drop" not in name
        ]
    if start == "decoder":  # the rest are those of ctc
        own = ("model.decoder.", "model.label_smoothing", "model.ctc_weight", "model.validation_beam", "data.pieces")
        passed_over += [name for name in names if not name.startswith(own)]
    if start.endswith("probe"):  # the two share all but the crop
        own = "model." if start == "ctc-probe" else "data.crop_seconds"
        passed_over += ["model.encoder", *(name for name in names if not name.startswith(own))]
    before, idle, refused = outcome(settings, tmp_path / "before"), [], []
    assert isinstance(before, int), before
    for name, value in names.items():
        if not any(name == each or name.startswith(f"{each}.") for each in passed_over):
            other = other_value(name, value, starts["sounds"])
            after = outcome(
                settings, tmp_path / name, f"--{name}={other if isinstance(other, str) else json.dumps(other)}"
            )
            idle += [name] * (after == before)
            refused += [(name, after)] * isinstance(after, str)
    print(f"refused: {[name for name, _ in refused]}")
    assert not idle
    assert not [(name, message) for name, message in refused if name.rpartition(".")[2] not in message]


@pytest.fixture(scope="module")
def trained(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    hubert(*fit_arguments(tones, folder))
    return folder


def test_a_starting_model_decides_the_shape_and_config_yaml_says_so(tones, starts, trained, tmp_path):
    start = [*fit_arguments(tones, tmp_path), f"--model.init_from={trained}"]
    for layers in (6, 12):  # 12 is the default
        assert "starts from has layers=2" in refusal(*start, f"--model.encoder.layers={layers}")
    assert "has width=32" in refusal(*start, '--config={"model": {"encoder": {"width": 64}}}')

    ctc = {"task": "ctc", "model": {"init_from": str(trained)}, "data": starts["ctc"]["data"]}
    tune = ["fit", f"--config={json.dumps(ctc)}", f"--trainer.default_root_dir={tmp_path}", "--trainer.max_steps=2"]
    assert "uses model.regularisation.dropout" in refusal(*tune, "--model.encoder.dropout=0.3")
    hubert(*tune, "--model.regularisation.dropout=0.3")
    ran = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert ran["model"]["encoder"] == torch.load(tmp_path / "model.ckpt")["hubert"]["encoder"]
    assert (ran["model"]["encoder"]["layers"], ran["model"]["encoder"]["dropout"]) == (2, 0.3) and ran["trainer"][
        "precision"
    ]
    assert "Continuing from step 2" in hubert("fit", "--config", tmp_path / "config.yaml").err


def test_a_round_takes_its_shape_from_where_it_starts_unless_it_asks_for_another(tones, tmp_path):
    planned = ["run", "small", "--train", tones["train"], "--valid", tones["valid"], "--out", tmp_path, "--dry-run"]
    assert "starts from has layers=10" in refusal(*planned, "--rounds.round2.model.encoder.layers=12")
    assert "the layers have no attention" in refusal(*planned, "--model.encoder.heads=4")
    hubert(*planned, "--rounds.round1.model.encoder.width=64")
    assert Run.open(tmp_path).stage("round3.train").calls[0]["model"]["encoder"]["width"] == 64


def test_a_checkpoints_own_settings_cannot_be_overridden_in_vain(tones, trained, tmp_path):
    data = [f"--data.{name}={value}" for name, value in tones.items()]
    again = [
        "fit",
        *data,
        f"--ckpt_path={trained}/checkpoints/step-0000004.ckpt",
        f"--trainer.default_root_dir={tmp_path}",
    ]
    for flag in ("--model.encoder.dropout=0.3", "--model.weight_decay=0.5", "--model.optimizer=muon"):
        assert "the checkpoint has its own" in refusal(*again, "--trainer.max_steps=5", flag)
    assert "not for `hubert validate`" in refusal(
        "validate", *data, f"--ckpt_path={trained}", "--model.learning_rate=1"
    )


def test_training_noise_is_refused_in_a_test(tones, trained):
    given = [f"--ckpt_path={trained}", f"--data.test={tones['valid']}", f"--data.test_labels={tones['valid_labels']}"]
    assert "in_evaluation is false" in refusal("test", *given, "--data.noise.probability=1")
    noisy = [*given, "--data.noise.in_evaluation=true"]
    for name in ("probability", "snr_spread_db"):
        assert "every utterance gets the noise" in refusal("test", *noisy, f"--data.noise.{name}=0.5")


def test_dropping_a_stream_is_refused_in_a_test(starts, tmp_path):
    """It would seem to score the lips alone, and the model would get both streams."""
    lips = starts["lips"]
    hubert("fit", f"--config={json.dumps(lips)}", "--trainer.max_steps=1", f"--trainer.default_root_dir={tmp_path}")
    given = [f"--data.test={lips['data']['train']}", f"--data.test_labels={lips['data']['train_labels']}"]
    assert "it is for training" in refusal("test", f"--ckpt_path={tmp_path}", *given, "--data.both_probability=0")


def test_the_frozen_share_follows_the_runs_length(starts, trained, tmp_path, tmp_path_factory):
    sources = [
        "--train",
        starts["sounds"],
        "--valid",
        write_corpus(tmp_path_factory.mktemp("valid") / "corpus", [[np.full(16_000, 0.1)]], ["ab"]),
        "--data.batch_seconds=4",
        "--data.pack_seconds=4",
    ]
    planned = ["finetune", trained, *sources, "--out", tmp_path, "--dry-run"]
    assert "uses model.regularisation.dropout" in refusal(*planned, "--model.encoder.dropout=0.3")
    assert "would never learn" in refusal(*planned, "--model.freeze_steps=9", "--trainer.max_steps=8")
    log = hubert("finetune", trained, *sources, "--out", tmp_path, "--trainer.max_steps=8").err
    before, after = (
        weights(path)["network.encoder.layers.0.qkv.weight"]
        for path in (trained / "model.ckpt", tmp_path / "finetune/model.ckpt")
    )
    assert "first 6 of 8 updates" in log and not torch.equal(before, after)
    with pytest.raises(UserError, match="would never learn"):
        frozen_steps(10_000, None, 2000)
    assert [frozen_steps(None, share, 2000) for share in (None, 1)] == [1000, 2000]
    presets = {path.stem: read_settings(path) for path in SHIPPED.glob("finetune/*.yaml")}
    counts = {
        name: frozen_steps(None, each["model"]["freeze_share"], each["trainer"]["max_steps"])
        for name, each in presets.items()
    }
    decoders = {name: counts.pop(name) for name in presets if name.endswith("h-decoder")}
    assert [decoders[name] for name in sorted(decoders)] == [14_400, 18_000, 30_000, 60_000]
    assert set(counts.values()) == {0, 70, 150, 10_000} and counts["10min"] == counts["large-960h"] == 10_000


def test_the_profiler_and_the_summary_show_and_other_strategies_are_refused(tones, tmp_path):
    shown = hubert(*fit_arguments(tones, tmp_path), "--trainer.profiler=simple", "--trainer.enable_model_summary=true")
    assert "training_step" in (tmp_path / "fit-profile.txt").read_text() and "Trainable params" in shown.out + shown.err
    for strategy in ("fsdp", "deepspeed", "ddp_spawn"):
        assert "trainer" in refusal(*fit_arguments(tones, tmp_path / strategy), f"--trainer.strategy={strategy}")


def test_every_command_takes_json(tones, trained, tmp_path):
    assert {"train/loss", "valid/loss"} < set(hubert(*fit_arguments(tones, tmp_path), "--json").json)
    given = [f"--ckpt_path={trained}", f"--data.test={tones['valid']}", f"--data.test_labels={tones['valid_labels']}"]
    assert hubert("test", *given, "--json").json["test/utterances"] == 11
    first = json.loads(hubert("predict", *given, "--json").out.splitlines()[0])
    assert hubert("predict", *given).out.startswith(f"{first['id']}\t{first['prediction']}\n")


def test_the_resume_guard_refuses_a_setting_that_it_does_not_know():
    require_same_settings("it", {"model": {"rate": 1}}, {"model": {"rate": 1, "optimizer": "adam"}})
    for value in (0, None, {"deep": 1}):
        with pytest.raises(UserError, match=r"model\.novelty=unrecorded"):
            require_same_settings("it", {"model": {"rate": 1}}, {"model": {"rate": 1, "novelty": value}})
    require_same_settings("it", {"freeze_steps": 70}, {"freeze_steps": None, "freeze_share": 0.47})
    with pytest.raises(UserError, match="freeze_steps=70"):
        require_same_settings("it", {"freeze_steps": 70}, {"freeze_steps": 5, "freeze_share": 0.47})
