"""Tiny random models from the real libraries, and files in fairseq's layout."""

import argparse
import collections
import json
import sys
import types
import typing
from contextlib import contextmanager
from unittest import mock

import numpy as np
import soundfile
import torch
from torchaudio import models

from hubert_lightning.prepare.prepare import prepare

AUDIO = 0.1 * torch.randn(6000, generator=torch.Generator().manual_seed(0))
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
LETTERS = ["|", "B", "A", "C"]
CONVS = [(16, 10, 5), *[(16, 3, 2)] * 4, *[(16, 2, 2)] * 2]


def shaken(module):
    """Fresh norms and biases are all ones and zeros, which would hide a swap."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module.eval()


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs).detach().abs().max())


def torchaudio_model(large=False, outputs=None, width=32):
    torch.manual_seed(0)
    shape = [
        "layer_norm" if large else "group_norm",
        CONVS,
        large,
        width,
        0.0,
        8,
        4,
        2,
        4,
        0.0,
        48,
        0.0,
        0.0,
        large,
        0.0,
    ]
    return shaken(models.wav2vec2_model(*shape, outputs))


def fairseq_tensors(model, large=False, prefix=""):
    """A torchaudio model's encoder under fairseq's names."""
    encoder = model.encoder.transformer
    modules = {
        "layer_norm": model.encoder.feature_projection.layer_norm,
        "post_extract_proj": model.encoder.feature_projection.projection,
        "encoder.layer_norm": encoder.layer_norm,
    }
    for number, block in enumerate(model.feature_extractor.conv_layers):
        modules[f"feature_extractor.conv_layers.{number}.0"] = block.conv
        if block.layer_norm is not None:
            modules[f"feature_extractor.conv_layers.{number}.{'2.1' if large else '2'}"] = block.layer_norm
    for number, layer in enumerate(encoder.layers):
        parts = {
            "self_attn": layer.attention,
            "self_attn_layer_norm": layer.layer_norm,
            "fc1": layer.feed_forward.intermediate_dense,
            "fc2": layer.feed_forward.output_dense,
            "final_layer_norm": layer.final_layer_norm,
        }
        modules |= {f"encoder.layers.{number}.{name}": part for name, part in parts.items()}
    tensors = {f"{name}.{key}": value for name, part in modules.items() for key, value in part.state_dict().items()}
    conv = encoder.pos_conv_embed.conv
    gain, direction = conv.parametrizations.weight.original0, conv.parametrizations.weight.original1
    for name, tensor in {"bias": conv.bias, "weight_g": gain, "weight_v": direction}.items():
        tensors[f"encoder.pos_conv.0.{name}"] = tensor.detach()
    tensors["mask_emb"] = torch.ones(len(conv.bias))
    return collections.OrderedDict((prefix + name, tensor) for name, tensor in tensors.items())


def fairseq_settings(large=False, **changes):
    model = {
        "encoder_attention_heads": 4,
        "layer_norm_first": large,
        "activation_fn": "gelu",
        "conv_feature_layers": "[(16, 10, 5)] + [(16,3,2)] * 4 + [(16,2,2)] + [(16,2,2)]",
    }
    return {"model": model | changes, "task": {"normalize": large, "sample_rate": 16000}}


_FOREIGN = {}


def foreign(name, **attributes):
    """An object that pickles under another package's name."""
    module, _, short = name.rpartition(".")
    instance = _FOREIGN.setdefault(name, type(short, (), {"__module__": module}))()
    vars(instance).update(attributes)
    return instance


def fairseq_dictionary(symbols):
    return foreign("fairseq.data.dictionary.Dictionary", symbols=SPECIALS + symbols, nspecial=4)


def omegaconf_node(value, parent=None):
    metadata = foreign(
        "omegaconf.base.Metadata", ref_type=typing.Any, object_type=dict, resolver_cache=collections.defaultdict(dict)
    )
    metadata.key_type, metadata.element_type = str, int
    if not isinstance(value, dict):
        return foreign("omegaconf.nodes.AnyNode", _val=value, _parent=parent, _metadata=metadata)
    node = foreign("omegaconf.dictconfig.DictConfig", _parent=parent, _metadata=metadata)
    node._content = {name: omegaconf_node(item, node) for name, item in value.items()}
    return node


def namespace(settings):
    return argparse.Namespace(**settings["model"], **settings["task"])


@contextmanager
def _foreign_modules():
    modules = {}
    for name, kind in _FOREIGN.items():
        for module in (name.partition(".")[0], kind.__module__):
            modules.setdefault(module, types.ModuleType(module))
        setattr(modules[kind.__module__], kind.__name__, kind)
    with mock.patch.dict(sys.modules, modules):
        yield


def save_fairseq(path, legacy=False, **contents):
    extra = {"best": np.float64(1.5), "meter": foreign("fairseq.logging.meters.AverageMeter", sum=torch.ones(()))}
    with _foreign_modules():
        torch.save({"extra_state": extra, **contents}, path, _use_new_zipfile_serialization=not legacy)
    return str(path)


def small_corpus(folder, texts=("A B", "CAB", "B")):
    rows = []
    for number, text in enumerate(texts):
        noise = np.random.default_rng(number).normal(0, 0.1, 16000 + 777 * number)
        soundfile.write(folder / f"{number}.wav", noise, 16000)
        rows.append(
            {"path": f"{number}.wav", "id": ["a.1", "два", "../b c"][number]} | ({"text": text} if text else {})
        )
    (folder / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return prepare(folder / "list.jsonl", folder / "corpus", workers=1)
