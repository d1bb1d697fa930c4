"""What fairseq's and torchaudio's files share: tensors that give the shape, and facts that they leave out."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from hubert_lightning.checkpoint.source import CtcHead, Source, with_blank_first
from hubert_lightning.errors import UserError
from hubert_lightning.interop.key_names import POSITION, from_transformers
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.vocabulary import WORD_END, Vocabulary
from hubert_lightning.system.text import read_lines

log = logging.getLogger(__name__)

SPECIAL_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]  # fairseq puts these first, and the first is CTC's blank
LIBRISPEECH = "librispeech"
LIBRISPEECH_LETTERS = list("|ETAONIHSRDLUMWCFGYPBVK'XJQZ")
# The released English recognisers: torchaudio's file names, then fairseq's.
LIBRISPEECH_RELEASES = re.compile(
    r"(wav2vec2|hubert)_fairseq_\w+_asr_(ll10m|ls100|ls960)"
    r"|wav2vec2?_(small|big|vox)_(10m|100h|960h)(_new|_pl)?|hubert_\w+_ll60k_finetune_ls960"
)
# Attention heads of the released models, by width, layers and the norm of the convolutions.
RELEASED_HEADS = {
    (768, 12, "group"): 12,
    (1024, 24, "group"): 16,
    (1024, 24, "layer"): 16,
    (1280, 48, "layer"): 16,
    (1920, 48, "layer"): 16,
}


@dataclass(frozen=True)
class Hints:
    """What the user says of a file. It outranks what the file says."""

    heads: int | None = None
    norm_first: bool | None = None
    standardize_audio: bool | None = None
    dictionary: str | None = None


class StateDictModel(Source):
    def __init__(self, path: Path, weights: dict[str, Tensor], stated: dict[str, Any], hints: Hints) -> None:
        """`weights` is the encoder under transformers' names, and `stated` the settings that the file gives."""
        self.place = self.path = path
        self.weights, self.stated, self.hints = weights, stated, hints

    @cached_property
    def config(self) -> EncoderConfig:
        settings = self._shape()
        layer_norms = settings["conv_norm"] == "layer"
        hinted = {name: getattr(self.hints, name) for name in ("heads", "norm_first", "standardize_audio")}
        known = self.stated | {name: value for name, value in hinted.items() if value is not None}
        if unknown := [name for name in hinted if name not in known]:
            heads = RELEASED_HEADS.get((settings["width"], settings["layers"], settings["conv_norm"]))
            if not heads:
                options = ", ".join(f"--{name.replace('_', '-')}" for name in unknown)
                raise UserError(
                    f"{self.path} does not give all its settings, and has the shape of no released model. "
                    f"Convert it with `hubert import` and {options}."
                )
            known = {"heads": heads, "norm_first": layer_norms, "standardize_audio": layer_norms} | known
            taken = ", ".join(f"{name}={known[name]}" for name in unknown)
            log.warning("%s: taking %s, as in the released models of its shape.", self.path, taken)
        settings["frontend_grad_scale"] = 1.0 if layer_norms else 0.1
        return EncoderConfig(**settings | known, standardize_eps=1e-5)

    def encoder_weights(self) -> dict[str, Tensor]:
        return from_transformers(self.config, self.weights, self.path)

    def _named_head(self, weight: Tensor, bias: Tensor, stored_symbols: list[str] | None) -> CtcHead:
        symbols = stored_symbols
        if self.hints.dictionary or not symbols:
            letters = self._dictionary()
            # torchaudio's bundles drop the three special rows that follow the blank.
            symbols = (SPECIAL_SYMBOLS[:1] if len(weight) == len(letters) + 1 else SPECIAL_SYMBOLS) + letters
        if len(symbols) != len(weight):
            raise UserError(
                f"{self.path} has {len(weight)} outputs, and the dictionary makes {len(symbols)} with fairseq's "
                "special symbols. Give `hubert import` the --dictionary that it was trained with."
            )
        spelt = [WORD_END if symbol == "|" else symbol for symbol in symbols]
        vocabulary = Vocabulary(spelt, "characters" if WORD_END in spelt else "phones")
        return with_blank_first(CtcHead(vocabulary, weight, bias), blank=0)

    def _dictionary(self) -> list[str]:
        given = self.hints.dictionary
        if given == LIBRISPEECH or (not given and LIBRISPEECH_RELEASES.fullmatch(self.path.stem)):
            return LIBRISPEECH_LETTERS
        if not given:
            raise UserError(
                f"{self.path} does not name its CTC outputs. Convert it with `hubert import` and --dictionary FILE, "
                f"or --dictionary {LIBRISPEECH} for the letters of the released English models."
            )
        return [line.split()[0] for _, line in read_lines(Path(given)) if line.strip()]

    def _shape(self) -> dict[str, Any]:
        weights = self.weights
        try:
            width, frontend_width = weights["feature_projection.projection.weight"].shape
            ffn_width = len(weights["encoder.layers.0.feed_forward.intermediate_dense.weight"])
            direction = weights.get(f"{POSITION}.weight_v")
            if direction is None:
                direction = weights[f"{POSITION}.parametrizations.weight.original1"]
        except KeyError as error:
            raise UserError(
                f"{self.path} lacks the tensor {error.args[0]}, so it is not a HuBERT or wav2vec 2.0 encoder."
            ) from None
        return {
            "frontend_width": frontend_width,
            "conv_norm": "layer" if "feature_extractor.conv_layers.1.layer_norm.weight" in weights else "group",
            "conv_bias": "feature_extractor.conv_layers.0.conv.bias" in weights,
            "width": width,
            "layers": sum(name.endswith(".final_layer_norm.weight") for name in weights),
            "ffn_width": ffn_width,
            "position_kernel": direction.shape[2],
            "position_groups": width // direction.shape[1],
        }


def renamed(weights: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    """Apply each regular expression in turn to every name."""
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights
