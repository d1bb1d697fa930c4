"""The GPU's kernels, graphs and checks, on a stand-in and on the meta device."""

import copy
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import stand_in_gpu as stand_in
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, TINY, TINY_LIPS, hubert, write_corpus

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.data.masks import span_mask
from hubert_lightning.doctor import device_checks
from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_samples
from hubert_lightning.kernels import checks, cuda, graphs, reference, switch, utterance_convolution
from hubert_lightning.kernels.frames import Frames, Room
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models import windows
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.system import transfer
from hubert_lightning.units import codebook
from hubert_lightning.units.features import LayerOutputs, open_features

CPU = torch.device("cpu")
ROOM = Room(frames=150, utterances=5, longest=70)
MODELS = {
    "base": TINY | {"position_kernel": 16},
    "large": TINY | {"norm_first": True, "conv_norm": "layer", "standardize_audio": True, "conv_bias": True},
    "convolution": TINY | {"frontend": "filterbank", "mixing": "convolution", "frequency_warp": 0.2},
    "filterbank": TINY | {"frontend": "filterbank", "joined_frames": 4},
    "lips": TINY_LIPS | {"subtract_still": True},
}


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with stand_in.stand_in_gpu():
        yield


def predictor(name="base", objective=ObjectiveConfig(), **settings):
    torch.manual_seed(0)
    return Predictor(Encoder(EncoderConfig(**MODELS[name] | {"layers": 3} | settings)), objective, [5])


def batch_for(model, lengths, parts=None, dtype=torch.float32):
    input_spec, rng, clips = model.encoder.input_spec, np.random.default_rng(len(lengths)), []
    for length in lengths:
        audio = torch.from_numpy(rng.normal(0, 0.1, count_samples(length, input_spec.frame_rate))).to(dtype)
        video = torch.from_numpy(rng.integers(256, size=(length, 96, 96), dtype=np.uint8)) if input_spec.sees else None
        clips.append(Clip(audio, video))
    mask = np.concatenate([span_mask(length, 0.5, 3, rng) for length in lengths])
    pack = Pack.of(clips, mask, input_spec.frame_rate, tables=input_spec.tables, parts=parts)
    return pack, torch.from_numpy(rng.integers(5, size=(1, len(mask))))


def gradient(model, *batches, seed=0, bf16=True):
    """Accumulated over the batches."""
    model.zero_grad()
    for number, batch in enumerate(batches):
        torch.manual_seed(seed + number)
        with torch.autocast("cpu", enabled=bf16):
            loss = model(*batch)["loss"]
        loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def replaying(model):
    model = copy.deepcopy(model)
    model.encoder.runner = LayerRunner(compile=True, room=ROOM)
    return model


def error(found, expected):
    return checks.distance([found], [expected])


@pytest.mark.parametrize("name", MODELS)
def test_the_cpus_and_the_gpus_kernels_equal_the_reference(name):
    model = predictor(name, **NO_DROPOUT | {"layer_drop": 0.4}).double()
    batch = batch_for(model, [40, 1, 23, 9], [1, 2, 1], torch.float64)
    with switch.reference_kernels():
        expected = gradient(model, batch, bf16=False)
    assert error(gradient(model, batch, bf16=False), expected) < 1e-9
    rounded = copy.deepcopy(model).float(), batch_for(model, [40, 1, 23, 9], [1, 2, 1])
    bf16_error = error(gradient(*rounded), expected)
    with stand_in.stand_in_gpu():
        assert error(gradient(model, batch, bf16=False), expected) < 1e-9
        assert error(gradient(*rounded), expected) < 1.5 * bf16_error < 0.15
        assert not any(checks.faults.values())


def test_the_switch_is_a_variable_that_takes_two_values():
    code = "from hubert_lightning import kernels; import torch; print(kernels._on(torch.ones(1)).__name__)"
    chosen, wrong = (
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"HUBERT_KERNELS": value}, capture_output=True)
        for value in ("reference", "plain")
    )
    assert chosen.stdout.strip().endswith(b"reference") and b"must be fast or reference" in wrong.stderr


@pytest.mark.parametrize("name", MODELS)
def test_replayed_layers_give_the_plain_gradient_also_accumulated_and_after_an_update(gpu, name):
    plain = predictor(name, ObjectiveConfig(layers=[3, 1]), **NO_DROPOUT | {"layer_drop": 0.4})
    fast = replaying(plain)
    batches = [batch_for(plain, *each) for each in [([70, 50, 30], [1, 2]), ([4],), ([9, 8, 70, 1, 33], [2, 2, 1])]]
    for _ in range(2):
        assert error(gradient(fast, *batches), gradient(plain, *batches)) < 0.01
        for model in (fast, plain):
            for number, parameter in enumerate(model.parameters()):
                parameter.data += 0.05 * checks.noise(parameter.shape, parameter, number)
    assert [each.replays for each in fast.encoder.runner.replayed._graphs] == [2 + 2 * 6] * 2


def test_replayed_dropout_follows_the_seed_and_recording_leaves_the_draws_alone(gpu):
    model = replaying(predictor())
    batch = batch_for(model, [60, 40])
    first, again, other = (gradient(model, batch, seed=seed) for seed in (0, 0, 1))
    assert model.encoder.runner.replayed and torch.equal(first, again) and error(other, first) > 0.1


@pytest.mark.parametrize("lengths", [[70, 70, 30], [71, 20], [5] * 9], ids=["rows", "longest", "utterances"])
def test_a_pass_that_does_not_fit_takes_the_plain_path(gpu, lengths):
    plain = predictor()
    fast, batch = replaying(plain), batch_for(plain, lengths)
    gradient(fast, batch_for(plain, [60, 40]))
    assert not fast.encoder.runner.replayed.holds(batch[0].frames)
    assert torch.equal(gradient(fast, batch), gradient(plain, batch))


def test_frozen_layers_hooks_copies_and_a_second_forward_pass(gpu):
    plain = predictor(**NO_DROPOUT)
    fast, batch, seen = replaying(plain), batch_for(plain, [60, 40]), []
    for learns in (False, True):
        for model in (fast, plain):
            model.encoder.layers[1].requires_grad_(learns)
        assert error(gradient(fast, batch), gradient(plain, batch)) < 0.01
    assert fast.encoder.runner.replayed and not copy.deepcopy(fast).encoder.runner.replayed
    with fast.encoder.layers[0].ffn_in.register_forward_hook(lambda *_: seen.append(1)):
        gradient(fast, batch)
    assert seen
    with torch.autocast("cpu"):
        losses = [fast(*batch)["loss"] for _ in range(2)]
    with pytest.raises(RuntimeError, match="one backward pass for each forward"):
        sum(losses).backward()


def test_recomputing_takes_no_graphs(gpu):
    model = predictor()
    batch = batch_for(model, [60, 40])
    expected, model.encoder.runner = gradient(model, batch), LayerRunner(recompute=True, compile=True, room=ROOM)
    assert torch.equal(gradient(model, batch), expected) and not model.encoder.runner.replayed


def a_little_wrong(function):
    return lambda *arguments, **options: 1.2 * function(*arguments, **options)


def failing(_function):
    return mock.Mock(side_effect=RuntimeError("no kernel image"))


@pytest.mark.parametrize("harm", [a_little_wrong, failing])
@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        ("Triton attention", stand_in.triton_attention, "attend"),
        ("cuDNN", cuda, "_convolve_with_cudnn"),
        ("the position term", utterance_convolution, "by_spectra"),
        ("the fused norm", cuda, "_fused_norm_gelu"),
    ],
)
def test_a_kernel_that_fails_or_differs_gives_way_with_one_message(
    gpu, monkeypatch, caplog, name, owner, attribute, harm
):
    model = predictor("large", **NO_DROPOUT, position_kernel=16)
    batch = batch_for(model, [60, 40])
    with switch.reference_kernels():
        expected = gradient(model, batch, batch, bf16=False)
    monkeypatch.setattr(owner, attribute, harm(getattr(owner, attribute)))
    assert error(gradient(model, batch, batch), expected) < 0.03
    assert caplog.text.count(f"Going on without {name}") == 1


@pytest.mark.parametrize("harm", [a_little_wrong, failing])
def test_a_compiler_that_fails_or_differs_gives_way(gpu, monkeypatch, caplog, harm):
    plain = predictor(**NO_DROPOUT)
    batch = batch_for(plain, [60, 40])
    monkeypatch.setattr(torch, "compile", lambda function, **_: harm(function))
    assert torch.equal(gradient(replaying(plain), batch), gradient(plain, batch))
    assert "without CUDA graphs" in caplog.text and "without compiled layers" in caplog.text


def test_graphs_that_do_not_follow_their_buffers_give_way(gpu, monkeypatch, caplog):
    class Stale(stand_in.Recorder):
        def record(self, work):
            return lambda: None, work()

    monkeypatch.setattr(graphs, "Recorder", Stale)
    plain = predictor()
    batch = batch_for(plain, [60, 40])
    assert torch.equal(gradient(replaying(plain), batch), gradient(plain, batch))
    assert "without CUDA graphs" in caplog.text


def test_a_layer_that_reads_lengths_on_the_host_is_not_replayed(gpu, caplog):
    plain = predictor(heads=8)  # heads of 4, which only the reference attention takes
    batch = batch_for(plain, [60, 40])
    assert torch.equal(gradient(replaying(plain), batch), gradient(plain, batch))
    assert "reads the utterances' lengths on the host" in caplog.text


def test_real_compiled_layers_pass_their_check_and_compile_once_for_every_size():
    """On tensors from one buffer, as a GPU gets them. Inductor itself is left to the tests marked `gpu`."""
    codes = []

    def backend(graph, inputs):
        codes.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with (
        stand_in.stand_in_gpu(compiles=True),
        mock.patch.object(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True)),
    ):
        model, totals = predictor(layer_drop=0), []
        model.encoder.runner = LayerRunner(compile=True)
        for lengths in ([30, 70, 55], [90, 41], [25, 33, 80, 47]):
            pack, units = batch_for(model, lengths)
            pack = transfer.Parcel.of(pack, partial(transfer.staging_buffer, device=CPU)).open(CPU)
            assert gradient(model, (pack, units)).isfinite().all()
            totals.append(len(codes))
        assert totals == totals[:1] * 3
        # The stand-in records operators, which would keep the compiler from running, so here it only calls the layers.
        with mock.patch.object(graphs.Recorder, "record", lambda _, work: (lambda: None, work())):
            gradient(replaying(model), batch_for(model, [60, 40]))
        assert "away from the plain path" in checks.faults.pop(("CUDA graphs", CPU)) and not any(checks.faults.values())
    assert sum("torch.where" in code for code in codes) == 1 and all("hubert.attend" in code for code in codes)


def test_the_fused_norm_compiles_once_for_all_seven_layers():
    graphs_made = []
    compiler = partial(torch.compile, backend=lambda graph, _: graphs_made.append(graph) or graph)
    torch.compiler.reset()
    with stand_in.stand_in_gpu(compiles=True), mock.patch.object(torch, "compile", compiler):
        model = predictor("large")
        assert cuda.fuses_norm_and_gelu(CPU, 16)
        after_check = len(graphs_made)
        gradient(model, batch_for(model, [60, 40]), batch_for(model, [33, 70, 9]))
    assert len(graphs_made) - after_check <= 1


@pytest.mark.parametrize("name", MODELS)
def test_no_model_waits_or_loops_over_utterances(name, monkeypatch):
    """On the meta device any read fails. A copy from the host waits too, unless it is a parcel's."""
    blocking, counts = [], []

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            from_host = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            from_host |= function is torch.Tensor.to and args[0].is_cpu and not (kwargs or {}).get("non_blocking")
            if function is torch.Tensor.__getitem__ and args[0].is_meta:
                parts = args[1] if isinstance(args[1], tuple) else [args[1]]
                from_host = any(isinstance(x, list | np.ndarray) or getattr(x, "is_cpu", False) for x in parts)
            if from_host and result.is_meta:
                blocking.append(function)
            return result

    monkeypatch.setattr(checks, "passes", lambda *_: True)
    monkeypatch.setattr(cuda, "_fused_norm_gelu", reference.norm_gelu)
    model = predictor(name, layer_drop=0)
    batches = [batch_for(model, [576 // count] * count, [count // 2] * 2, torch.bfloat16) for count in (6, 6, 48)]
    model.to("meta", torch.bfloat16)
    monkeypatch.setattr(
        torch.fft, "rfft", lambda x, _: mock.Mock(real=x[..., :257], imag=x[..., :257])
    )  # it has no bf16
    for pack, units in batches:
        units = units.to("meta")
        model.zero_grad()
        with Copies(), stand_in.Watch() as watch:
            model(pack.to("meta"), units)["loss"].backward()
        counts.append(watch.operators)
    assert counts[1] == counts[2] and not blocking
    assert all(parameter.grad is not None for parameter in model.parameters())


@given(st.lists(st.integers(1, 150), min_size=1, max_size=4), st.sampled_from([16, 31, 128]))
def test_separate_spectra_are_the_convolution_whatever_the_neighbours_hold(lengths, taps):
    like = torch.empty(0, dtype=torch.float64)
    x, weight, scale = (checks.noise(shape, like) for shape in [(sum(lengths), 12), (12, 4, taps), (taps,)])
    expected = reference.convolve_utterances(x, Frames.of_lengths(lengths), weight, scale, False)
    nans = torch.full((70, 12), torch.nan, dtype=torch.float64)
    between = torch.cat([nans, x, nans]), Frames.of_lengths([70, *lengths, 70])
    torch.testing.assert_close(utterance_convolution.by_separate_spectra(*between, weight, scale)[70:-70], expected)


@pytest.mark.parametrize("name", ["base", "large", "filterbank"])
def test_features_do_not_depend_on_neighbours_or_on_the_path(name):
    encoder, short = predictor(name, position_kernel=128).encoder.eval(), 0.1 * torch.randn(16_000)
    (expected,) = encoder.features([short])
    with stand_in.stand_in_gpu():
        found = encoder.features(
            [1000 * torch.randn(40_000, requires_grad=True), short, torch.full((9000,), torch.nan)]
        )[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["mfcc", "layer"])
def test_labelling_waits_once_a_pack_and_does_not_loop_over_utterances(gpu, monkeypatch, kind):
    features = LayerOutputs(predictor().encoder.eval()) if kind == "layer" else open_features(kind, None, False)
    features.standardized, counts = True, []
    book = codebook.Codebook(checks.noise((7, features.width), torch.empty(0)), features, {})
    label, opened = book.labeller(CPU, "bf16"), transfer.Parcel.open
    monkeypatch.setattr(windows, "GPU_PACK_SECONDS", 24)
    monkeypatch.setattr(codebook, "fetch", lambda tensor: lambda: tensor.cpu())
    for count in (6, 6, 48):
        waveforms = [checks.noise([count_samples(1200 // count)], torch.empty(0), n) for n in range(3 * count)]
        with stand_in.Watch([book.centroids]) as watch:

            def on_device(*given, watch=watch):
                watch.add(transfer._tensors(pack := opened(*given)))
                return pack

            monkeypatch.setattr(transfer.Parcel, "open", on_device)
            assert len(list(label(waveforms))) == 3 * count
        assert watch.waits == ["cpu"] * 3
        counts.append(watch.launches)
    assert counts[1] == counts[2]
    with pytest.raises(UserError, match="diverged"):
        list(label([waveforms[0], torch.full((800,), torch.nan)]))


def test_the_stages_give_the_cpus_labels(tmp_path):
    rng = np.random.default_rng(0)
    shards = [[rng.normal(0, 0.1, size).astype("f4") for size in rng.integers(400, 30_000, 20)] for _ in range(3)]
    corpus, found = write_corpus(tmp_path / "corpus", shards), []
    for place, context in (("cpu", mock.MagicMock()), ("gpu", stand_in.stand_in_gpu())):
        with context:
            hubert("cluster", corpus, tmp_path / f"{place}.codebook", "--clusters=5", "--standardize")
            hubert("label", corpus, tmp_path / f"{place}.codebook", tmp_path / place)
        found.append(np.concatenate([each.units for each in LabelSet(tmp_path / place).read(range(60))]))
    assert np.mean(found[0] == found[1]) > 0.995


def test_the_doctors_checks_take_the_fast_paths_and_report_one_that_gives_way(gpu, monkeypatch):
    monkeypatch.setattr(device_checks, "TWO_LAYERS", EncoderConfig(**TINY | NO_DROPOUT))
    monkeypatch.setattr(device_checks, "MAX_TIMED_UTTERANCES", 2)
    monkeypatch.setattr(device_checks, "TIMED_SECONDS", 1)
    for module in (device_checks, sys.modules["hubert_lightning.kernels.precision"]):
        monkeypatch.setattr(module, "uses_bf16", lambda _, precision: precision != "fp32")
    assert "with replayed layers" in device_checks.check_step(CPU, "HuBERT")
    assert "audio-seconds per second" in device_checks.measure_rate(CPU, EncoderConfig(**TINY))
    with pytest.raises(RuntimeError, match=r"flash attention \(heads of 80\) gave way"):  # a CPU has no such kernel
        device_checks.check_kernels(CPU)
