"""What our own layers share."""

from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import Linear, dropout, residual_norm
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.layers.base import Layer


class Block(Layer):
    """A step that mixes frames and then a feed-forward block, each with a residual sum and a norm."""

    takes_spare_rows = True

    def forward(self, x: Tensor, frames: Frames, wanted: Frames | None = None) -> Tensor:
        """(frames, width) to the same, or to the `wanted` frames alone. Spare rows may follow the frames."""
        return self._feed_forward(self._mix(x, frames, wanted))[0]

    def with_feed_forward(self, x: Tensor, frames: Frames) -> tuple[Tensor, Tensor]:
        return self._feed_forward(self._mix(x, frames, None))

    def _mix(self, x: Tensor, frames: Frames, wanted: Frames | None) -> Tensor:
        raise NotImplementedError

    def _add_feed_forward(self) -> None:
        """Called last, because an optimiser's stored state goes by the order of the parameters."""
        self.ffn_in = Linear(self.config.width, self.config.ffn_width)
        self.ffn_out = Linear(self.config.ffn_width, self.config.width)
        self.ffn_norm = nn.LayerNorm(self.config.width)
        for layer in self.children():
            if isinstance(layer, Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def _residual(self, x: Tensor, branch: Tensor, norm: nn.LayerNorm) -> Tensor:
        x = dropout(branch, self.config.dropout, self.training, onto=x)
        return x if self.config.norm_first else residual_norm(x, norm)

    def _feed_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        source = self.ffn_norm(x) if self.config.norm_first else x
        branch = self.ffn_out(dropout(functional.gelu(self.ffn_in(source)), self.config.ffn_dropout, self.training))
        return self._residual(x, branch, self.ffn_norm), branch
