"""Settings of the two heads."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from tfasr.config.settings import Settings


class CtcSettings(Settings):
    weight: NonNegativeFloat = 1.0  # of this head's loss
    consistency: NonNegativeFloat = 0.0  # above 0, each clip is heard twice, and this weighs the disagreement


class TransducerSettings(Settings):
    weight: NonNegativeFloat = 1.0  # of this head's loss
    prediction: Literal["lstm", "stateless"] = "lstm"
    prediction_width: PositiveInt = 320
    context: PositiveInt = 2  # the tokens that a stateless network sees
    joint_width: PositiveInt = 320
    dropout: float = Field(default=0.1, ge=0, lt=1)  # on the prediction network's output
    loss: Literal["exact", "pruned"] = "exact"
    band: int = Field(default=5, ge=2)  # the label positions that the pruned loss keeps at each frame
    noise_from_step: NonNegativeInt | None = None  # variational noise starts here; None is never
    noise_deviation: NonNegativeFloat = 0.075
    noise_seed: int = Field(default=0, ge=0, lt=2**31)
