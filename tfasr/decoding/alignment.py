"""Forced alignment: the single most probable path of known labels through an utterance."""

from collections.abc import Sequence

import numpy as np

from tfasr.decoding.result import Hypothesis
from tfasr.decoding.transducer_steps import TransducerSteps
from tfasr.errors import DataError


def ctc_align(log_probs: np.ndarray, labels: Sequence[int]) -> Hypothesis:
    """The Viterbi path through log-probabilities [T,V]. A token's score is that of its first frame."""
    states = np.zeros(2 * len(labels) + 1, np.int64)  # the labels, with a blank before, between and after them
    states[1::2] = labels
    may_skip = states[2:] != states[:-2]  # the blank between two different labels

    best = np.full(len(states), -np.inf)
    best[0] = 0.0
    moves = np.empty((len(log_probs), len(states)), np.int8)  # how many states each best path moved on by
    arrivals = np.full((3, len(states)), -np.inf)
    for frame, row in enumerate(log_probs):
        arrivals[0], arrivals[1, 1:], arrivals[2, 2:] = best, best[:-1], np.where(may_skip, best[:-2], -np.inf)
        moves[frame] = arrivals.argmax(axis=0)
        best = arrivals.max(axis=0) + row[states]

    state = len(states) - 1 - int(best[::-1][:2].argmax())
    score = _checked(best[state], labels, len(log_probs))
    path = np.empty(len(log_probs), np.int64)
    for frame in reversed(range(len(log_probs))):
        path[frame] = state
        state -= int(moves[frame, state])
    starts, ends = (np.searchsorted(path, np.arange(1, len(states), 2), side).tolist() for side in ("left", "right"))
    scores = [float(log_probs[start, label]) for label, start in zip(labels, starts, strict=True)]
    return Hypothesis(tuple(map(int, labels)), tuple(starts), tuple(ends), tuple(scores), score)


def transducer_align(steps: TransducerSteps, labels: Sequence[int]) -> Hypothesis:
    """The Viterbi path through the lattice of frames and labels. Any number of labels may share a frame."""
    tokens = [int(label) for label in labels]
    states = [steps.start()]
    for token in tokens:
        states += steps.advance(states[-1:], [token])

    best = [0.0] + [-np.inf] * len(tokens)
    emit = np.empty((steps.frames, len(tokens)))
    emitted = np.zeros((steps.frames, len(tokens)), bool)  # whether the best path past this label emits it here
    for frame in range(steps.frames):
        log_probs = steps.log_probs(frame, states)
        emit[frame] = log_probs[np.arange(len(tokens)), tokens]
        for index, gain in enumerate(emit[frame].tolist()):
            if best[index] + gain > best[index + 1]:
                best[index + 1], emitted[frame, index] = best[index] + gain, True
        best = (np.array(best) + log_probs[:, 0]).tolist()

    score = _checked(best[-1], labels, steps.frames)
    frames, frame = [0] * len(tokens), steps.frames - 1
    for index in reversed(range(len(tokens))):
        while not emitted[frame, index]:
            frame -= 1
        frames[index] = frame
    scores = tuple(float(emit[frame, index]) for index, frame in enumerate(frames))
    return Hypothesis(tuple(tokens), tuple(frames), tuple(frame + 1 for frame in frames), scores, score)


def _checked(score: float, labels: Sequence[int], frames: int) -> float:
    if not np.isfinite(score):
        raise DataError(f"{len(labels)} tokens cannot be aligned to {frames} frames. Is this the audio of that text?")
    return float(score)
