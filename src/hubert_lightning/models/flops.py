"""The arithmetic in a training step."""

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.pack import Pack


def training_flops(config: EncoderConfig, pack: Pack) -> float:
    """Matrix-product operations, forward and backward, without the heads. Masked frames cost the front end nothing."""
    frames, visible, width = len(pack.frames.index), len(pack.visible.index), config.width
    frontend = 0.0
    if config.frontend == "waveform":
        taps = 3 * (8 + 4 + 2 + 1) * len(pack.block_starts) + 2 * (2 + 1) * visible
        frontend = taps * config.frontend_width**2
    projection = visible * config.frontend_width * width
    position = frames * config.position_kernel * width**2 / config.position_groups
    attention = 2 * width * sum(length**2 for length in pack.frames.lengths)
    layer = frames * (4 * width**2 + 2 * width * config.ffn_width) + attention
    backward = 3 * (projection + position + layer * config.layers * (1 - config.layer_drop))
    return 2 * (backward + frontend * (3 if config.frontend_grad_scale else 1))
