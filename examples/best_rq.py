"""BEST-RQ (Chiu et al. 2022): predict, at masked frames, a random quantizer's code for the clean filterbank frame.

hubert run examples/best_rq.yaml --train AUDIO --valid AUDIO --out runs/best-rq
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import Batch, Encoder, EncoderConfig, SelfSupervised, UserError


class RandomQuantizer(nn.Module):
    """Drawn once and never trained. As buffers, the draws are saved with the model."""

    def __init__(self, width: int, codes: int, code_width: int) -> None:
        super().__init__()
        self.register_buffer("projection", nn.init.xavier_uniform_(torch.empty(width, code_width)))
        self.register_buffer("codewords", functional.normalize(torch.randn(codes, code_width), dim=1))

    def forward(self, frames: Tensor) -> Tensor:
        """(frames, width) to (frames,): the codeword with the highest cosine. A frame's own length cannot matter."""
        with torch.autocast(frames.device.type, enabled=False):  # in bf16, close codewords would tie
            return (frames @ self.projection @ self.codewords.T).argmax(1)


class BestRq(SelfSupervised):
    sees_masked_frames = True  # the labels come from under the masks

    def __init__(self, codes: int = 8192, code_width: int = 16, noise: float = 0.1, **kwargs: Any) -> None:
        """The arguments become settings under `model`, beside those that `kwargs` passes on.

        Args:
            codes: Codewords in the random quantizer.
            code_width: Their width.
            noise: The standard deviation of what replaces a masked frame.
        """
        super().__init__(**kwargs)
        self.codes, self.code_width, self.noise = codes, code_width, noise

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        super().check(encoder, data, label_sets, max_steps)
        if encoder.frontend != "filterbank":
            raise UserError("BEST-RQ quantizes filterbank frames. Set model.encoder.frontend=filterbank.")

    def idle_settings(self) -> dict[str, str]:
        return super().idle_settings() | {"encoder.input_dropout": "BEST-RQ masks with noise, and has no dropout there"}

    def make_network(self, encoder: Encoder) -> nn.Module:
        encoder.mask_vector.requires_grad_(False)  # noise takes its place, and DDP would wait for its gradient
        quantizer = RandomQuantizer(encoder.config.frontend_width, self.codes, self.code_width)
        head = nn.Linear(encoder.config.width, self.codes)
        return nn.ModuleDict({"encoder": encoder, "quantizer": quantizer, "head": head})

    def sums(self, batch: Batch) -> dict[str, Tensor]:
        """Totals, not means: the framework adds them over packs and ranks, and divides `loss` by `count` once."""
        encoder, pack = self.network["encoder"], batch.pack
        masked = pack.masked.index  # (masked frames,) rows of the pack

        frames = encoder.front_end_features(pack)  # (frames, frontend_width), standardised over each utterance
        labels = self.network["quantizer"](frames[masked])
        noisy = frames.index_copy(0, masked, self.noise * torch.randn_like(frames[masked]))
        (x,) = encoder.run_layers(encoder.project(noisy), pack, [encoder.config.layers], wanted=pack.masked)

        logits = self.network["head"](x).to(frames.dtype)
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="sum"),
            "count": torch.ones_like(labels).sum(),
            "masked_accuracy": (logits.argmax(1) == labels).sum(),  # each is logged over `count`
        }
