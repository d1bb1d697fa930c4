"""fairseq's HuBERT and wav2vec 2.0 checkpoints, s3prl's conversions of them, and WavLM's original files."""

import logging
import re
from pathlib import Path
from typing import Any

import torch

from hubert_lightning.checkpoint.source import CtcHead, UnitHead
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.key_names import MASK_VECTOR, POSITION
from hubert_lightning.interop.pickles import plain
from hubert_lightning.interop.state_dicts import SPECIAL_SYMBOLS, Hints, StateDictModel, renamed
from hubert_lightning.models.frontends.waveform import KERNELS, STRIDES
from hubert_lightning.settings.classes import with_options

log = logging.getLogger(__name__)

TO_TRANSFORMERS = {
    r"^w2v_encoder\.w2v_model\.": "",
    r"(conv_layers\.\d+)\.0\.": r"\1.conv.",
    r"(conv_layers\.\d+)\.2\.(1\.)?": r"\1.layer_norm.",
    r"^layer_norm\.": "feature_projection.layer_norm.",
    r"^post_extract_proj\.": "feature_projection.projection.",
    r"^encoder\.pos_conv\.0\.": f"{POSITION}.",
    r"\.self_attn\.": ".attention.",
    r"\.self_attn_layer_norm\.": ".layer_norm.",
    r"\.fc1\.": ".feed_forward.intermediate_dense.",
    r"\.fc2\.": ".feed_forward.output_dense.",
    r"\.relative_attention_bias\.": ".rel_attn_embed.",
    r"\.grep_linear\.": ".gru_rel_pos_linear.",
    r"\.grep_a$": ".gru_rel_pos_const",
    r"^mask_emb$": MASK_VECTOR,
}
HEADS = ("w2v_encoder.proj.", "final_proj.", "label_embs_concat", "target_glu.", "quantizer.", "project_q.")
# Our setting, and fairseq's name for it.
SETTINGS = {
    "heads": "encoder_attention_heads",
    "norm_first": "layer_norm_first",
    "standardize_audio": "normalize",
    "frontend_grad_scale": "feature_grad_mult",
    "input_dropout": "dropout_input",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "ffn_dropout": "activation_dropout",
    "layer_drop": "encoder_layerdrop",
}
FIXED = {"activation_fn": "gelu", "sample_rate": SAMPLE_RATE}


def is_fairseq(contents: dict[str, Any]) -> bool:
    return any("encoder.pos_conv." in str(name) for name in _tensors(contents))


class FairseqModel(StateDictModel):
    def __init__(self, path: Path, contents: dict[str, Any], hints: Hints) -> None:
        self.contents, self.settings = contents, _settings(contents)
        _require_supported(path, self.settings)
        self.tensors = renamed(_tensors(contents), TO_TRANSFORMERS)
        encoder = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(HEADS)}
        norm, projection = encoder.get("feature_projection.layer_norm.weight"), "feature_projection.projection"
        if norm is not None and f"{projection}.weight" not in encoder:  # fairseq has none between equal widths
            encoder |= {f"{projection}.weight": torch.eye(len(norm)), f"{projection}.bias": torch.zeros(len(norm))}
        stated = {ours: self.settings[theirs] for ours, theirs in SETTINGS.items() if theirs in self.settings}
        if (table := encoder.get("encoder.layers.0.attention.rel_attn_embed.weight")) is not None:
            options = {"buckets": len(table), "max_distance": self.settings.get("max_distance", 800)}
            stated["mixing"] = with_options("wavlm", options)
        super().__init__(path, encoder, stated, hints)

    def ctc_head(self) -> CtcHead | None:
        if "w2v_encoder.proj.weight" not in self.tensors:
            return None
        if any(name.startswith("decoder.") for name in self.tensors):
            raise UserError(f"{self.path} has an attention decoder. Only CTC recognisers are supported.")
        symbols = (self._task_state("target_dictionary") or {}).get("symbols")
        return self._named_head(self.tensors["w2v_encoder.proj.weight"], self.tensors["w2v_encoder.proj.bias"], symbols)

    def unit_heads(self) -> list[UnitHead]:
        if not {"label_embs_concat", "final_proj.weight"} <= set(self.tensors):
            return []
        table, weight, bias = (
            self.tensors[name] for name in ("label_embs_concat", "final_proj.weight", "final_proj.bias")
        )
        label_sets = self._label_sets(len(table))
        if "target_glu.0.weight" in self.tensors or sum(map(len, label_sets)) != len(table):
            log.warning("%s: leaving out the head, which has target_glu or lacks its dictionaries.", self.path)
            return []
        # Untied label sets have their projections stacked. Tied ones share one.
        projections = list(zip(weight.split(table.shape[1]), bias.split(table.shape[1]), strict=True))
        tables, temperature = table.split(list(map(len, label_sets))), self.settings.get("logit_temp", 0.1)
        return [
            UnitHead(*projections[number % len(projections)], tables[number][_unit_rows(symbols)], temperature)
            for number, symbols in enumerate(label_sets)
        ]

    def _label_sets(self, rows: int) -> list[list[str]]:
        """Each one's symbols, by row."""
        dictionaries = self._task_state("dictionaries") or []
        if stored := self.contents.get("dictionaries_symbols") or [each["symbols"] for each in dictionaries]:
            return stored
        if len(self.settings.get("labels", ["km"])) > 1:
            return []
        log.warning("%s has no dictionary. Taking its units to be listed in order from 0.", self.path)
        return [SPECIAL_SYMBOLS + [str(unit) for unit in range(rows - len(SPECIAL_SYMBOLS))]]

    def _task_state(self, name: str) -> Any:
        return plain((self.contents.get("task_state") or {}).get(name))


def _tensors(contents: dict[str, Any]) -> dict[str, Any]:
    tensors = contents.get("model_weight", contents.get("model"))
    return tensors if isinstance(tensors, dict) else {}


def _settings(contents: dict[str, Any]) -> dict[str, Any]:
    """The task's and the model's together. A fine-tuned model keeps those of its encoder under `w2v_args`."""
    converted = {"task": contents.get("task_cfg"), "model": contents.get("model_cfg")}
    outer = _flattened(plain(contents.get("cfg") or contents.get("args") or converted))
    inner = _flattened(outer.get("w2v_args") or {})
    return outer | inner | {name: outer[name] for name in ("normalize",) if name in outer}


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """`cfg` has sections, and `args` is flat. Empty values and omegaconf's references say nothing."""
    sections = [config[name] for name in ("model", "task") if isinstance(config.get(name), dict)] or [config]
    return {
        name: value
        for section in sections
        for name, value in section.items()
        if value is not None and not (isinstance(value, str) and value.startswith(("${", "???")))
    }


def _require_supported(path: Path, settings: dict[str, Any]) -> None:
    for name, wanted in FIXED.items():
        if settings.get(name, wanted) != wanted:
            raise UserError(f"{path} has {name}={settings[name]}. Only {wanted} is supported.")
    if text := settings.get("conv_feature_layers"):
        # A Python expression such as "[(512,10,5)] + [(512,3,2)] * 4", which fairseq evaluates and we must not.
        layers: list[tuple[int, int]] = []
        for group, repeats in re.findall(r"\[(.*?)\](?:\*(\d{1,2}))?", str(text).replace(" ", "")):
            layers += [(int(k), int(s)) for k, s in re.findall(r"\(\d+,(\d+),(\d+)\)", group)] * int(repeats or 1)
        if layers != list(zip(KERNELS, STRIDES, strict=True)):
            raise UserError(f"{path} has conv_feature_layers={text}. Only HuBERT's kernels and strides are supported.")


def _unit_rows(symbols: list[str]) -> list[int]:
    """A dictionary may list units in any order, and fairseq trains those that it lacks as <unk>."""
    rows = {int(symbol): row for row, symbol in enumerate(symbols) if symbol.isdecimal()}
    if not rows:  # named labels, such as phones, are numbered as listed
        return list(range(len(SPECIAL_SYMBOLS), len(symbols)))
    return [rows.get(unit, SPECIAL_SYMBOLS.index("<unk>")) for unit in range(max(rows) + 1)]
