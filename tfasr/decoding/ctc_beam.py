"""CTC prefix beam search."""

import math
from operator import itemgetter
from typing import Any

import numpy as np

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding.prefixes import Prefix, Trail, best_first, candidates, soften
from tfasr.decoding.result import Hypothesis
from tfasr.decoding.scorer import Scorer

# The search adds and multiplies probabilities, rescaled at each frame, which in Python is far cheaper than working
# on logarithms. A path is (total, prefix, share ending in a blank, share ending in a token, the trail of each share).
_Path = tuple[float, Prefix, float, float, Trail, Trail]
_LARGEST_GAIN = 200.0  # keeps a scorer's factor within the range of a float
_TOTAL = itemgetter(0)


def ctc_beam_search(
    log_probs: np.ndarray, settings: DecodingSettings, scorer: Scorer | None = None
) -> list[Hypothesis]:
    """The likeliest token sequences for one utterance's `log_probs` [T,V], best first.

    A sequence's score is its log-probability, summed over the alignments that stayed in the beam, plus the scorer's.
    """
    softened = soften(log_probs, settings.temperature)
    frames: list[dict[int, tuple[float, float]]] = [{} for _ in log_probs]
    rows, tokens = candidates(softened, settings)
    choices = zip(np.exp(softened[rows, tokens]).tolist(), log_probs[rows, tokens].tolist(), strict=True)
    for row, token, choice in zip(rows.tolist(), tokens.tolist(), choices, strict=True):
        frames[row][token] = choice

    beam: list[_Path] = [(1.0, Prefix.empty(scorer), 1.0, 0.0, None, None)]
    margin = math.exp(-settings.path_margin)
    log_scale = 0.0
    after_silence = True
    for frame, (blank, offered) in enumerate(zip(np.exp(softened[:, 0]).tolist(), frames, strict=True)):
        if after_silence and not offered:  # every path ends in a blank and takes another, so none changes rank
            log_scale += math.log(blank)
            continue
        log_scale += math.log(beam[0][0])
        beam = _advance(beam, frame, blank, offered, settings, margin, scorer)
        after_silence = not offered
    return best_first(
        (
            (prefix, log_scale + math.log(total), blank_trail if in_blank > in_token else token_trail)
            for total, prefix, in_blank, in_token, blank_trail, token_trail in beam
        ),
        scorer,
    )


def _advance(
    beam: list[_Path],
    frame: int,
    blank: float,
    offered: dict[int, tuple[float, float]],
    settings: DecodingSettings,
    margin: float,
    scorer: Scorer | None,
) -> list[_Path]:
    """The beam one frame later, divided by its former best total.

    `offered` maps the tokens worth trying, likeliest first, to their probability and their reported score.
    """
    scale = 1.0 / beam[0][0]
    by_prefix = {path[1]: path for path in beam}
    paths: list[_Path] = []
    token_trail: Any

    # Prefixes that are already in the beam: by a blank, by holding their last token, or from their parent.
    for total, prefix, in_blank, in_token, blank_trail, token_trail in beam:
        trail = blank_trail if in_blank > in_token else token_trail
        choice = offered.get(prefix.token)
        if choice is None:
            in_token = 0.0
        else:
            probability, score = choice
            arriving = 0.0
            if parent := by_prefix.get(prefix.parent):
                arriving, parent_trail = _share_before(prefix.token, parent)
                arriving *= _factor(prefix.gain)
            if arriving > in_token:
                token_trail = (parent_trail, frame, frame + 1, score)
            elif in_token:
                token_trail = (token_trail[0], token_trail[1], frame + 1, token_trail[3])
            in_token = (in_token + arriving) * scale * probability
        in_blank = total * scale * blank
        paths.append((in_blank + in_token, prefix, in_blank, in_token, trail, token_trail))

    # New prefixes. Each has one source, so a hopeless one can be dropped before it is built or scored.
    floor = 0.0
    for token, (probability, score) in offered.items():
        for path in beam:
            if path[0] * scale * probability < floor:
                break
            child = path[1].child(token, scorer)
            if child not in by_prefix:
                share, trail = _share_before(token, path)
                total = share * scale * probability * _factor(child.gain)
                paths.append((total, child, 0.0, total, None, (trail, frame, frame + 1, score)))
        paths.sort(key=_TOTAL, reverse=True)
        del paths[settings.beam_size :]
        floor = margin * paths[0][0]
        if len(paths) == settings.beam_size and not settings.phrases:  # a boost may yet lift a weak path into the beam
            floor = max(floor, paths[-1][0])
    if not offered:
        paths.sort(key=_TOTAL, reverse=True)
    while paths[-1][0] < margin * paths[0][0]:
        paths.pop()
    return paths


def _share_before(token: int, path: _Path) -> tuple[float, Trail]:
    """The part of a path that `token` can follow, since a doubled token needs a blank between."""
    total, prefix, in_blank, in_token, blank_trail, token_trail = path
    if token == prefix.token:
        return in_blank, blank_trail
    return total, blank_trail if in_blank > in_token else token_trail


def _factor(gain: float) -> float:
    return math.exp(gain if -_LARGEST_GAIN < gain < _LARGEST_GAIN else math.copysign(_LARGEST_GAIN, gain))
