"""What every kind of model file can be asked for."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.models.autoencoder import Bottleneck
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import BLANK, Vocabulary


class CtcHead(NamedTuple):
    vocabulary: Vocabulary
    weight: Tensor
    bias: Tensor


class UnitHead(NamedTuple):
    """A cosine head for one label set."""

    weight: Tensor
    bias: Tensor
    embeddings: Tensor
    temperature: float = 0.1


class Source(ABC):
    """A file or folder that holds a model, ours or another tool's."""

    place: object
    """Names the model in messages."""

    @property
    @abstractmethod
    def config(self) -> EncoderConfig: ...

    @abstractmethod
    def encoder_weights(self) -> dict[str, Tensor]:
        """Under our names, and not backed by the file."""

    @abstractmethod
    def ctc_head(self) -> CtcHead | None: ...

    @property
    def is_autoencoder(self) -> bool:
        return False

    @property
    def has_decoder(self) -> bool:
        return False

    def bottleneck(self) -> Bottleneck | None:
        return None

    def unit_heads(self) -> list[UnitHead]:
        return []

    @property
    def codebooks(self) -> dict[int, Tensor]:
        """By layer, any (codewords, width) that it has learned for its teacher's standardised feed-forward outputs."""
        return {}

    def teacher(self) -> Encoder:
        return self.encoder()

    def encoder(self) -> Encoder:
        config, weights = self.config, self.encoder_weights()
        try:
            return Encoder.from_weights(config, weights)
        except RuntimeError as error:
            fault = str(error).splitlines()[-1].strip()
            raise UserError(f"{self.place} does not have the shape of a HuBERT encoder: {fault}") from None

    def recognizer(self) -> Recognizer | None:
        if not (head := self.ctc_head()):
            return None
        recognizer = Recognizer(self.encoder(), head.vocabulary)
        recognizer.head.load_state_dict({"weight": head.weight, "bias": head.bias})
        return recognizer.eval()

    def encoder_decoder(self) -> EncoderDecoder | None:
        return None

    def predictor(self) -> Predictor:
        """It has no heads if the file has none."""
        heads, objective = self.unit_heads(), ObjectiveConfig()
        if heads:
            objective = ObjectiveConfig(embedding_width=len(heads[0].weight), temperature=heads[0].temperature)
        predictor = Predictor(self.encoder(), objective, [len(head.embeddings) for head in heads])
        for module, (weight, bias, embeddings, _) in zip(predictor.heads, heads, strict=True):
            module.load_state_dict({"projection.weight": weight, "projection.bias": bias, "embeddings": embeddings})
        return predictor.eval()


def with_blank_first(head: CtcHead, blank: int) -> CtcHead:
    """Move the blank's row to where our vocabulary has it, and drop its name."""
    symbols = head.vocabulary.symbols
    rows = [row for row in range(len(symbols)) if row != blank]
    rows.insert(BLANK, blank)
    vocabulary = Vocabulary(["" if row == blank else symbols[row] for row in rows], head.vocabulary.kind)
    return CtcHead(vocabulary, head.weight[rows], head.bias[rows])
