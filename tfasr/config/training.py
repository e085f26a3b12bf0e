"""The `training` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tfasr.config.settings import Settings


class ConstantRate(Settings):
    type: Literal["constant"] = "constant"
    value: NonNegativeFloat


class PiecewiseRate(Settings):
    type: Literal["piecewise"] = "piecewise"
    boundaries: tuple[NonNegativeInt, ...] = Field(min_length=1)
    values: tuple[NonNegativeFloat, ...]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if len(self.values) != len(self.boundaries) + 1 or list(self.boundaries) != sorted(set(self.boundaries)):
            raise ValueError("'boundaries' must rise, and 'values' must have one more entry than they.")
        return self


class WarmUpRate(Settings):
    warmup_steps: PositiveInt = 1000
    peak: PositiveFloat | None = None  # factor * (width * warmup_steps) ** -0.5, unless given
    factor: PositiveFloat = 1.0
    width: PositiveInt | None = None  # the encoder's last, unless given


class TransformerRate(WarmUpRate):
    type: Literal["transformer"] = "transformer"


class ExponentialRate(WarmUpRate):
    type: Literal["exponential"] = "exponential"
    end_step: PositiveInt | None = None  # the run's last, unless given
    alpha: float = Field(default=0.05, gt=0, le=1)


class CosineRate(WarmUpRate):
    type: Literal["cosine"] = "cosine"
    end_step: PositiveInt | None = None
    low: NonNegativeFloat = 0.0


class CosineRestartsRate(Settings):
    """Keras' `CosineDecayRestarts`."""

    type: Literal["cosine_restarts"] = "cosine_restarts"
    initial_learning_rate: PositiveFloat
    first_decay_steps: PositiveInt
    t_mul: float = Field(default=2.0, ge=1)
    m_mul: PositiveFloat = 1.0
    alpha: NonNegativeFloat = 0.0


class PolynomialRate(Settings):
    """Keras' `PolynomialDecay`."""

    type: Literal["polynomial"] = "polynomial"
    initial_learning_rate: PositiveFloat
    decay_steps: PositiveInt
    end_learning_rate: NonNegativeFloat = 0.0
    power: PositiveFloat = 1.0
    cycle: bool = False


Rate = Annotated[
    ConstantRate | PiecewiseRate | TransformerRate | ExponentialRate | CosineRate | CosineRestartsRate | PolynomialRate,
    Field(discriminator="type"),
]


class OptimizerSettings(Settings):
    type: Literal["adamw", "adam", "muon", "sgd"] = "adamw"
    learning_rate: PositiveFloat | None = None  # short for a constant schedule
    schedule: Rate | None = None
    weight_decay: NonNegativeFloat | None = None  # 0.01 for adamw and muon, else 0; with adam it is coupled L2
    beta_1: float = Field(default=0.9, ge=0, lt=1)
    beta_2: float = Field(default=0.98, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-9
    momentum: float = Field(default=0.9, ge=0, lt=1)
    clip_norm: PositiveFloat | None = 5.0

    @model_validator(mode="after")
    def _one_rate(self) -> Self:
        if self.learning_rate and self.schedule:
            raise ValueError("give either 'learning_rate' or 'schedule'. Set the other to null.")
        return self


class ValidationSettings(Settings):
    every_epochs: PositiveInt = 1
    every_steps: PositiveInt | None = None  # replaces `every_epochs`
    start_step: NonNegativeInt = 0
    max_batches: PositiveInt | None = None


class EarlyStoppingSettings(Settings):
    patience: PositiveInt = 10
    min_delta: NonNegativeFloat = 0.0
    baseline: float | None = None
    restore_best_weights: bool = False


class CheckpointSettings(Settings):
    every_epochs: PositiveInt | None = 1
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt = 3
    keep_best: PositiveInt = 1


class LogSettings(Settings):
    every_steps: PositiveInt = 100
    smoothing: float = Field(default=0.9, ge=0, lt=1)
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None


class TrainingSettings(Settings):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    steps_per_epoch: PositiveInt | None = None
    accumulate_steps: PositiveInt = 1
    recompute_activations: bool = False
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16"] = "float32"
    jit_compile: bool = False
    strategy: Literal["auto", "single", "mirrored", "multi_worker", "tpu"] = "auto"
    devices: tuple[str, ...] = ()
    tpu: str | None = None

    optimizer: OptimizerSettings = OptimizerSettings()
    encoder_optimizer: OptimizerSettings | None = None
    freeze_encoder_steps: NonNegativeInt = 0
    ema_decay: float | None = Field(default=None, gt=0, lt=1)

    monitor: str | None = None  # the first validation set's WER, or without one the training loss
    direction: Literal["min", "max"] = "min"
    training_wer: bool = False
    validation: ValidationSettings = ValidationSettings()
    early_stopping: EarlyStoppingSettings | None = None
    checkpoints: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if not (self.epochs or self.steps or self.minutes):
            raise ValueError("give the run a limit: 'epochs', 'steps' or 'minutes'.")
        return self
