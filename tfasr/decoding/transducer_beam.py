"""Transducer beam search, one frame at a time."""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding.candidates import candidates, soften
from tfasr.decoding.prefixes import Prefix, PrefixTree, Trail
from tfasr.decoding.result import Hypothesis
from tfasr.decoding.scorer import Scorer
from tfasr.decoding.transducer_steps import TransducerSteps


class _Path(NamedTuple):
    score: float
    prefix: Prefix
    trail: Trail


def transducer_beam_search(
    steps: TransducerSteps, settings: DecodingSettings, scorer: Scorer | None = None
) -> list[Hypothesis]:
    """The likeliest token sequences for one utterance, best first.

    A sequence's score is its log-probability, summed over the alignments that stayed in the beam, plus the scorer's.
    As in greedy decoding, a path that reaches `max_symbols_per_frame` moves to the next frame without a blank.
    """
    tree = PrefixTree(scorer)
    beam = [_Path(0.0, tree.root, None)]
    states = {tree.root: steps.start()}  # the prediction network's
    for frame in range(steps.frames):
        leaving: dict[Prefix, _Path] = {}
        active = beam
        for _ in range(settings.max_symbols_per_frame):
            log_probs = steps.log_probs(frame, [states[path.prefix] for path in active])
            softened = soften(log_probs, settings.temperature)
            for path, blank in zip(active, softened[:, 0].tolist(), strict=True):
                _merge(leaving, _Path(path.score + blank, path.prefix, path.trail))
            active = _emit(active, leaving, frame, log_probs, softened, settings, tree)
            if not active:
                break
            _predict(steps, states, [path.prefix for path in active])
        for path in active:
            _merge(leaving, path)
        beam = _prune(list(leaving.values()), settings)
    return tree.best_first((path.prefix, path.score, path.trail) for path in beam)


def _emit(
    active: list[_Path],
    leaving: dict[Prefix, _Path],
    frame: int,
    log_probs: np.ndarray,
    softened: np.ndarray,
    settings: DecodingSettings,
    tree: PrefixTree,
) -> list[_Path]:
    """The active paths with one more token, where that can still compete with the paths `leaving` this frame."""
    rows, tokens = candidates(softened, settings)
    if not len(rows):
        return []
    rivals = heapq.nlargest(settings.beam_size, (path.score for path in leaving.values()))
    cutoff = rivals[-1] if len(rivals) == settings.beam_size else -math.inf
    scores = np.array([path.score for path in active])[rows] + softened[rows, tokens]
    near = scores >= max(rivals[0], scores.max()) - settings.path_margin
    longer = []
    for row, token, score in zip(rows[near].tolist(), tokens[near].tolist(), scores[near].tolist(), strict=True):
        _, prefix, trail = active[row]
        child = tree.child(prefix, token)
        # Another alignment of a sequence in the beam adds to it, however weak it is alone.
        if score + child.gain > cutoff or child in leaving:
            trail = (trail, token, frame, frame + 1, float(log_probs[row, token]))
            longer.append(_Path(score + child.gain, child, trail))
    return _prune(longer, settings)


def _predict(steps: TransducerSteps, states: dict[Prefix, Any], prefixes: list[Prefix]) -> None:
    """Runs the prediction network, in one batch, for the prefixes that it has not seen."""
    if new := [prefix for prefix in prefixes if prefix not in states]:
        advanced = steps.advance([states[prefix.parent] for prefix in new], [prefix.token for prefix in new])
        states.update(zip(new, advanced, strict=True))


def _merge(paths: dict[Prefix, _Path], path: _Path) -> None:
    """Adds the probabilities of a sequence's alignments, and keeps the times of the likelier."""
    if other := paths.get(path.prefix):
        likelier = path if path.score > other.score else other
        path = _Path(float(np.logaddexp(path.score, other.score)), path.prefix, likelier.trail)
    paths[path.prefix] = path


def _prune(paths: list[_Path], settings: DecodingSettings) -> list[_Path]:
    paths.sort(key=lambda path: -path.score)
    margin = settings.path_margin
    return [path for path in paths[: settings.beam_size] if path.score >= paths[0].score - margin]
