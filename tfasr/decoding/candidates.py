"""Which tokens the beam searches try."""

import numpy as np

from tfasr.config.decoding import DecodingSettings
from tfasr.errors import NOT_FINITE, ModelError

_FEWEST_CANDIDATES = 16


def soften(log_probs: np.ndarray, temperature: float) -> np.ndarray:
    """Log-probabilities [K,V] at a temperature."""
    if temperature == 1.0:
        return log_probs
    scaled = (log_probs - _row_best(log_probs)) / temperature
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


def candidates(log_probs: np.ndarray, settings: DecodingSettings) -> tuple[np.ndarray, np.ndarray]:
    """The rows and tokens of `log_probs` [K,V] that are worth trying, by row and then best first, blanks excepted.

    The model alone decides this, so no weight or boost can bring in a token that was clearly not spoken.
    """
    near = log_probs >= _row_best(log_probs) - settings.token_margin
    near[:, 0] = False
    rows, tokens = np.divmod(near.ravel().nonzero()[0], near.shape[1])  # `nonzero` is far slower in two dimensions
    order = np.lexsort((-log_probs[rows, tokens], rows))
    rank_in_row = np.arange(len(rows)) - rows.searchsorted(rows)
    kept = order[rank_in_row < max(settings.beam_size, _FEWEST_CANDIDATES)]
    return rows[kept], tokens[kept]


def _row_best(log_probs: np.ndarray) -> np.ndarray:
    best = log_probs.max(axis=1, keepdims=True)
    if not np.isfinite(best).all():
        raise ModelError(NOT_FINITE)
    return best
