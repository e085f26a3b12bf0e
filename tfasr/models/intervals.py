"""What "every N steps" means to a callback."""


class StepWatch:
    """Between two of a callback's calls the step may stand still, in accumulation, or jump several ahead."""

    def __init__(self, step: int) -> None:
        self.step = step

    def passed_multiple(self, step: int, *, of: int | None) -> bool:
        """Moves on to `step`, and tells whether it reached or passed a multiple on the way. None has no multiples."""
        before, self.step = self.step, step
        return bool(of and before // of < step // of)
