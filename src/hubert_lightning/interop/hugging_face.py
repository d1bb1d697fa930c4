"""Reading transformers' HuBERT and wav2vec 2.0 models from a folder or the Hub, without transformers."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.files import read_json
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.key_names import from_transformers
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.waveform import KERNELS, STRIDES

MODEL_TYPES = ("hubert", "wav2vec2")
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
STANDARDIZE_EPS = 1e-7


class TransformersModel:
    def __init__(self, model: str) -> None:
        self.model = model
        self.settings = self.json("config.json")
        if self.settings.get("model_type") not in MODEL_TYPES:
            kind = f"a {self.settings['model_type']} model" if "model_type" in self.settings else "no model"
            raise UserError(f"{model} holds {kind}. Give a checkpoint, a run folder, or a HuBERT or wav2vec 2.0 model.")

    @property
    def config(self) -> EncoderConfig:
        processor = self.json("preprocessor_config.json") or self.json("processor_config.json").get(
            "feature_extractor", {}
        )
        widths = self.settings.get("conv_dim", [512] * len(KERNELS))
        fixed = FIXED | {"conv_dim": widths[:1] * len(KERNELS), "sampling_rate": SAMPLE_RATE}
        for name, value in (self.settings | processor).items():
            if name in fixed and value != fixed[name]:
                raise UserError(f"{self.model} has {name}={value}. Only {fixed[name]} is supported.")
        settings = {ours: self.settings[theirs] for ours, theirs in SETTINGS.items() if theirs in self.settings}
        layer_norms = settings.get("conv_norm") == "layer"  # the published recipes pair these with standardised audio
        return EncoderConfig(
            frontend_width=widths[0],
            frontend_grad_scale=1.0 if layer_norms else 0.1,
            standardize_audio=processor.get("do_normalize", True) if processor else layer_norms,
            standardize_eps=STANDARDIZE_EPS,
            **settings,
        )

    def encoder(self, weights: dict[str, Tensor]) -> Encoder:
        prefix = f"{self.settings['model_type']}."
        bare = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        config = self.config
        return Encoder.from_weights(config, from_transformers(config, bare or weights, self.model))

    def weights(self) -> dict[str, Tensor]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            if path := self._file(name):
                return self._read_weights(path)
            if parts := self.json(f"{name}.index.json").get("weight_map"):
                paths = filter(None, map(self._file, sorted(set(parts.values()))))
                return {key: tensor for path in paths for key, tensor in self._read_weights(path).items()}
        raise UserError(f"{self.model} has neither model.safetensors nor pytorch_model.bin.")

    def json(self, name: str) -> dict[str, Any]:
        path = self._file(name)
        try:
            return read_json(path) if path else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None

    def _read_weights(self, path: Path) -> dict[str, Tensor]:
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{path} holds pickled objects that could run code, so it was not loaded.") from None
        except (safetensors.SafetensorError, RuntimeError, EOFError) as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def _file(self, name: str) -> Path | None:
        if Path(self.model).is_dir():
            return Path(self.model, name) if Path(self.model, name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.model, name))
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError):
            raise UserError(f"{self.model} is not a file, a folder, or a model that Hugging Face offers.") from None
