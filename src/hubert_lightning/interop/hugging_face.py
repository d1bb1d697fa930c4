"""Reading transformers' HuBERT, wav2vec 2.0 and WavLM models from a folder or the Hub, without transformers."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from hubert_lightning.checkpoint.hub import ModelFiles
from hubert_lightning.checkpoint.source import CtcHead, Source, with_blank_first
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.key_names import from_transformers
from hubert_lightning.interop.pickles import read_torch_file
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.waveform import KERNELS, STRIDES
from hubert_lightning.models.vocabulary import WORD_END, Vocabulary
from hubert_lightning.settings.classes import with_options

log = logging.getLogger(__name__)

MODEL_TYPES = ("hubert", "wav2vec2", "wavlm")
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Our setting, and its name in config.json.
SETTINGS = {
    "conv_norm": "feat_extract_norm",
    "conv_bias": "conv_bias",
    "projection_norm": "feat_proj_layer_norm",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "norm_first": "do_stable_layer_norm",
    "position_kernel": "num_conv_pos_embeddings",
    "position_groups": "num_conv_pos_embedding_groups",
    "input_dropout": "feat_proj_dropout",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "ffn_dropout": "activation_dropout",
    "layer_drop": "layerdrop",
}
WAVLM_OPTIONS = {"buckets": "num_buckets", "max_distance": "max_bucket_distance"}
# What our encoder does not let vary.
FIXED = {
    "conv_kernel": list(KERNELS),
    "conv_stride": list(STRIDES),
    "hidden_act": "gelu",
    "feat_extract_activation": "gelu",
    "layer_norm_eps": 1e-5,
    "conv_pos_batch_norm": False,
    "add_adapter": False,
    "adapter_attn_dim": None,
}
STANDARDIZE_EPS = 1e-7  # fixed in its feature extractor
TOKENIZERS = {"characters": "Wav2Vec2CTCTokenizer", "phones": "Wav2Vec2PhonemeCTCTokenizer"}


class TransformersModel(Source):
    def __init__(self, model: str) -> None:
        self.place = self.model = model
        self._files = ModelFiles(model)
        self.settings = self._files.json("config.json")
        if self.settings.get("model_type") not in MODEL_TYPES:
            kind = f"a {self.settings['model_type']} model" if "model_type" in self.settings else "no model"
            raise UserError(f"{model} holds {kind}. Give a checkpoint, a run, or a HuBERT, wav2vec 2.0 or WavLM model.")

    @cached_property
    def config(self) -> EncoderConfig:
        processor = self._files.json("preprocessor_config.json") or self._files.json("processor_config.json").get(
            "feature_extractor", {}
        )
        widths = self.settings.get("conv_dim", [512] * len(KERNELS))
        fixed = FIXED | {"conv_dim": widths[:1] * len(KERNELS), "sampling_rate": SAMPLE_RATE}
        for name, value in (self.settings | processor).items():
            if name in fixed and value != fixed[name]:
                raise UserError(f"{self.model} has {name}={value}. Only {fixed[name]} is supported.")
        settings = {ours: self.settings[theirs] for ours, theirs in SETTINGS.items() if theirs in self.settings}
        if self.settings["model_type"] == "wavlm":
            options = {ours: self.settings[theirs] for ours, theirs in WAVLM_OPTIONS.items() if theirs in self.settings}
            settings["mixing"] = with_options("wavlm", options)
        if self.settings["model_type"] != "hubert":  # only that one reads the setting
            settings["projection_norm"] = True
        layer_norms = settings.get("conv_norm") == "layer"  # the published recipes pair these with standardised audio
        if not processor:
            log.warning("%s has no preprocessor_config.json. Taking do_normalize=%s.", self.model, layer_norms)
        return EncoderConfig(
            frontend_width=widths[0],
            frontend_grad_scale=1.0 if layer_norms else 0.1,
            standardize_audio=processor.get("do_normalize", True) if processor else layer_norms,
            standardize_eps=STANDARDIZE_EPS,
            **settings,
        )

    def encoder_weights(self) -> dict[str, Tensor]:
        prefix, weights = f"{self.settings['model_type']}.", self._weights
        bare = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        return from_transformers(self.config, bare or weights, self.model)

    def ctc_head(self) -> CtcHead | None:
        if "lm_head.weight" not in self._weights:
            return None
        weight, bias = self._weights["lm_head.weight"], self._weights["lm_head.bias"]
        tokenizer = self._files.json("tokenizer_config.json")
        tokens = self._tokens(tokenizer, len(weight))
        word_end = _token_text(tokenizer.get("word_delimiter_token", "|"))
        spelling = str.lower if tokenizer.get("do_lower_case") else str
        vocabulary = Vocabulary(
            [WORD_END if token == word_end else spelling(token) for token in tokens],
            "phones" if tokenizer.get("tokenizer_class") == TOKENIZERS["phones"] else "characters",
        )
        # transformers decodes with the tokenizer's padding as the blank.
        padding = _token_text(tokenizer.get("pad_token"))
        blank = tokens.index(padding) if padding in tokens else self.settings.get("pad_token_id") or 0
        return with_blank_first(CtcHead(vocabulary, weight, bias), blank)

    def _tokens(self, tokenizer: dict[str, Any], count: int) -> list[str]:
        """By output."""
        numbers = self._files.json("vocab.json")
        numbers = numbers.get(tokenizer.get("target_lang", ""), numbers)
        tokens = {str(number): token for token, number in numbers.items()}
        tokens |= {number: _token_text(token) for number, token in tokenizer.get("added_tokens_decoder", {}).items()}
        if len(tokens) < count:
            tokens |= {str(number): token for token, number in self._files.json("added_tokens.json").items()}
        if any(str(number) not in tokens for number in range(count)):
            raise UserError(
                f"{self.model} has no vocab.json that names its {count} outputs. Add its tokenizer's files."
            )
        return [tokens[str(number)] for number in range(count)]

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        path = self._files.find(*WEIGHTS, *(f"{name}.index.json" for name in WEIGHTS))
        if path is None:
            raise UserError(f"{self.model} has neither {' nor '.join(WEIGHTS)}.")
        if path.name in WEIGHTS:
            return _read_weights(path)
        weights: dict[str, Tensor] = {}
        for name in sorted(set(self._files.json(path.name).get("weight_map", {}).values())):
            if not (part := self._files.find(name)):
                raise UserError(f"{self.model} lacks {name}, which {path.name} lists. Copy it again.")
            weights |= _read_weights(part)
        return weights


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def _token_text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
