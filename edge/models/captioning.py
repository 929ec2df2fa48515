"""What the captioners that `edge train` makes have in common."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from edge.models.base import Model, Settings, Stage, noise, require_range
from edge.models.search import Decoder, step_stage

SPECIAL_TOKENS = ("<pad>", "<unk>", "<end>")
PAD, UNKNOWN, END = range(len(SPECIAL_TOKENS))


@dataclass(frozen=True)
class CaptionSettings(Settings):
    beams: int = 3
    max_words: int = 20

    keep_calibration: ClassVar = ("beams", "max_words")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("beams", self.beams, 1, 16)
        require_range("max_words", self.max_words, 1, 128)


class CaptionModel(Model):
    """A frozen `encoder` gives features, `prefill` makes a context of them, and `decoder` writes from it."""

    task = "caption"

    encoder: nn.Module
    prefill: nn.Module
    decoder: Decoder
    feature_shape: tuple[int, ...]

    def start_from(self, features: Tensor, counts: Tensor) -> None:
        """Before training, sets what is quicker measured than learnt, from features and token counts."""

    def hidden(self, features: Tensor, tokens: Tensor) -> Tensor:
        """What `decoder.logits` predicts each token from, given those before it."""
        context = dict(zip(self.decoder.context, self.prefill(features), strict=True))
        return self.decoder.teacher_forced(context, tokens)

    def stages(self) -> dict[str, Stage]:
        def features(rows: int) -> dict[str, Tensor]:
            return {"features": noise(rows, *self.feature_shape)}

        return {
            "encode": self.encode_stage(self.encoder, "features"),
            "prefill": Stage(self.prefill, features, tuple(self.decoder.context)),
            "step": step_stage(self.decoder, self.settings.beams, self.settings.max_words),
        }
