"""Scoring a fine-tuned model before its first step, so that training can only improve on what it started from."""

import logging
from typing import Any

import keras

from tfasr.models.callbacks import Validation
from tfasr.training.checkpoints import Checkpoints
from tfasr.training.reporting import History, TensorBoard, format_scores

logger = logging.getLogger(__name__)


class Baseline(keras.callbacks.Callback):
    """Validates the untouched model, which stays `best.keras` until a score is as good. List it after the others."""

    def __init__(self, validation: Validation, saver: Checkpoints, history: History, board: TensorBoard) -> None:
        super().__init__()
        self.validation, self.saver, self.history, self.board = validation, saver, history, board

    def on_train_begin(self, logs: Any = None) -> None:
        if self.saver.position.batches:
            return
        scores = self.validation.run()
        logger.info("Before training: %s", format_scores(scores))
        if self.saver.monitor in scores:
            self.saver.set_baseline(float(scores[self.saver.monitor]))
        self.history.add_row(scores)
        self.board.write_validation(scores)

    def on_train_end(self, logs: Any = None) -> None:
        if self.saver.best_steps[:1] == [0]:
            logger.warning(
                "No validation was as good as the untouched model's, so that is best.keras. "
                "Lower the learning rate, or check the transcripts."
            )
