"""State dicts of torchaudio's Wav2Vec2Model and HuBERTPretrainModel. They hold no settings."""

from pathlib import Path
from typing import Any

from hubert_lightning.checkpoint.source import CtcHead, UnitHead
from hubert_lightning.interop.key_names import MASK_VECTOR
from hubert_lightning.interop.state_dicts import Hints, StateDictModel, renamed

TO_TRANSFORMERS = {
    r"^(model\.)?(wav2vec2\.)?": "",  # a bundle's or a LightningModule's wrapper, and HuBERTPretrainModel's
    r"^encoder\.feature_projection\.": "feature_projection.",
    r"^encoder\.transformer\.": "encoder.",
    r"^mask_generator\.mask_embedding$": MASK_VECTOR,
}
HEADS = ("aux.", "logit_generator.")


def is_torchaudio(contents: dict[str, Any]) -> bool:
    return any("encoder.transformer." in str(name) for name in contents.get("state_dict", contents))


class TorchaudioModel(StateDictModel):
    def __init__(self, path: Path, contents: dict[str, Any], hints: Hints) -> None:
        self.tensors = renamed(contents.get("state_dict", contents), TO_TRANSFORMERS)
        encoder = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(HEADS)}
        super().__init__(path, encoder, {}, hints)

    def ctc_head(self) -> CtcHead | None:
        if "aux.weight" not in self.tensors:
            return None
        return self._named_head(self.tensors["aux.weight"], self.tensors["aux.bias"], None)

    def unit_heads(self) -> list[UnitHead]:
        names = [f"logit_generator.{name}" for name in ("final_proj.weight", "final_proj.bias", "label_embeddings")]
        if names[0] not in self.tensors:
            return []
        weight, bias, embeddings = (self.tensors[name] for name in names)
        return [UnitHead(weight, bias, embeddings)]
