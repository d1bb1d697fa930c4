"""The arithmetic in a training step."""

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.blocks import Blocks
from hubert_lightning.models.frontends.lips import STAGES
from hubert_lightning.models.layers.convolution import TAPS
from hubert_lightning.models.pack import SEEN_SIZE, STEM_FRAMES, Pack


def training_flops(config: EncoderConfig, pack: Pack) -> float:
    """Matrix-product operations, forward and backward, without the heads. Masked frames cost the front end nothing."""
    frames, computed, width = len(pack.frames.index), len(pack.computed.index), config.width
    frontend = 0.0
    if config.frontend == "waveform":
        taps = 3 * (8 + 4 + 2 + 1) * pack.table(Blocks).count + 2 * (2 + 1) * computed
        frontend = taps * config.frontend_width**2
    elif pack.mouths:
        frontend = len(pack.mouths.rows) * _resnet_products(config)
    projection = computed * config.frontend_width * width
    position = frames * config.position_kernel * width**2 / config.position_groups
    attention = 4 * frames * width**2 + 2 * width * sum(length**2 for length in pack.frames.lengths)
    mixing = attention if config.mixing == "attention" else TAPS * frames * width**2
    layer = mixing + 2 * frames * width * config.ffn_width
    backward = 3 * (projection + position + layer * config.layers * (1 - config.layer_drop))
    return 2 * (backward + frontend * (3 if config.frontend_grad_scale else 1))


def _resnet_products(config: EncoderConfig) -> float:
    """For one frame. Each stage halves the side, and after the first it begins with half its channels."""
    side = -(-SEEN_SIZE // config.video_shrink // 2)
    total = float(side**2 * config.resnet_width * STEM_FRAMES * 7 * 7)
    for stage in range(STAGES):
        side, convolutions = -(-side // 2), 2 * config.resnet_blocks - (stage > 0) * 4 / 9
        total += (side * (config.resnet_width << stage)) ** 2 * 9 * convolutions
    return total
