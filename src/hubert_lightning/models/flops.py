"""The arithmetic in a training step."""

from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack


def training_flops(encoder: Encoder, pack: Pack) -> float:
    """Matrix-product operations, forward and backward, without the heads. Masked frames cost the front end nothing."""
    config = encoder.config
    projection = len(pack.computed.index) * config.frontend_width * config.width
    frontend = encoder.frontend.products(pack) * (3 if config.frontend_grad_scale else 1)
    return 2 * (frontend + 3 * (projection + layer_products(encoder, pack, 1 - config.layer_drop)))


def layer_products(encoder: Encoder, pack: Pack, kept_share: float = 1.0) -> float:
    """The multiplications in a forward pass through the position term and the layers, which are taken to be alike."""
    config, lengths = encoder.config, pack.frames.lengths
    position = sum(lengths) * config.position_layers * config.position_kernel * config.width**2 / config.position_groups
    return position + encoder.layers[-1].products(lengths) * config.layers * kept_share  # type: ignore[operator]
