"""CTC prefix beam search.

It adds and multiplies probabilities, rescaled at each frame, which in Python is far cheaper than working on
logarithms. For the same reason a path is a plain tuple, and the loops over paths make few calls.
"""

import math
from operator import itemgetter
from typing import Any

import numpy as np

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding.candidates import candidates, soften
from tfasr.decoding.prefixes import Prefix, PrefixTree, Trail
from tfasr.decoding.result import Hypothesis
from tfasr.decoding.scorer import Scorer

# A prefix's total and the trail of its larger share, then the share that ends in a blank and the share that ends in
# its token, each with its trail.
_Path = tuple[Prefix, float, Trail, float, Trail, float, Trail]
# The tokens worth trying on a frame, likeliest first, each with its probability and its reported score.
_Offered = dict[int, tuple[float, float]]
_TOTAL = itemgetter(1)


def ctc_beam_search(
    log_probs: np.ndarray, settings: DecodingSettings, scorer: Scorer | None = None
) -> list[Hypothesis]:
    """The likeliest token sequences for one utterance's `log_probs` [T,V], best first.

    A sequence's score is its log-probability, summed over the alignments that stayed in the beam, plus the scorer's.
    """
    softened = soften(log_probs, settings.temperature)
    frames: list[_Offered] = [{} for _ in range(len(log_probs))]
    rows, tokens = candidates(softened, settings)
    choices = zip(np.exp(softened[rows, tokens]).tolist(), log_probs[rows, tokens].tolist(), strict=True)
    for row, token, choice in zip(rows.tolist(), tokens.tolist(), choices, strict=True):
        frames[row][token] = choice

    beam = _Beam(settings, scorer)
    after_silence = True
    for frame, (blank, offered) in enumerate(zip(np.exp(softened[:, 0]).tolist(), frames, strict=True)):
        if after_silence and not offered:  # every path ends in a blank and takes another, so none changes rank
            beam.log_scale += math.log(blank)
        else:
            beam.advance(frame, blank, offered)
            after_silence = not offered
    return beam.hypotheses()


class _Beam:
    def __init__(self, settings: DecodingSettings, scorer: Scorer | None) -> None:
        self.size = settings.beam_size
        self.margin = math.exp(-settings.path_margin)
        self.has_phrases = bool(settings.phrases)
        self.tree = PrefixTree(scorer)
        self.paths: list[_Path] = [(self.tree.root, 1.0, None, 1.0, None, 0.0, None)]  # best first
        self.log_scale = 0.0  # of what the paths have been divided by

    def advance(self, frame: int, blank: float, offered: _Offered) -> None:
        best = self.paths[0][1]
        self.log_scale += math.log(best)
        by_prefix = {path[0]: path for path in self.paths}
        paths = self._same_prefixes(frame, blank, offered, 1 / best, by_prefix)
        if offered:  # a blank alone changes no path's rank
            self._add_new_prefixes(paths, frame, offered, 1 / best, by_prefix)
            floor = self.margin * paths[0][1]
            while paths[-1][1] < floor:
                paths.pop()
        self.paths = paths

    def _same_prefixes(
        self, frame: int, blank: float, offered: _Offered, scale: float, by_prefix: dict[Prefix, _Path]
    ) -> list[_Path]:
        """The beam's prefixes one frame later: by a blank, by holding their last token, or from their parent."""
        blank *= scale
        paths: list[_Path] = []
        token_trail: Any
        for prefix, total, trail, _, _, in_token, token_trail in self.paths:
            in_blank = total * blank
            token = prefix.token
            if token not in offered:
                paths.append((prefix, in_blank, trail, in_blank, trail, 0.0, None))
                continue
            probability, score = offered[token]
            arriving = 0.0
            if prefix.parent in by_prefix:
                parent, arriving, before, parent_in_blank, parent_blank_trail, _, _ = by_prefix[prefix.parent]
                if token == parent.token:  # a doubled token needs a blank between
                    arriving, before = parent_in_blank, parent_blank_trail
                arriving *= prefix.factor
            if arriving > in_token:
                token_trail = (before, token, frame, frame + 1, score)
            elif in_token:
                token_trail = (token_trail[0], token, token_trail[2], frame + 1, token_trail[4])
            in_token = (in_token + arriving) * scale * probability
            larger = trail if in_blank > in_token else token_trail
            paths.append((prefix, in_blank + in_token, larger, in_blank, trail, in_token, token_trail))
        return paths

    def _add_new_prefixes(
        self, paths: list[_Path], frame: int, offered: _Offered, scale: float, by_prefix: dict[Prefix, _Path]
    ) -> None:
        """Leaves the best of all in `paths`, sorted.

        A new prefix has one source, so a hopeless one can be dropped before it is built or scored.
        """
        floor = self.margin * paths[0][1]
        step = self.tree.scorer.step
        for token, (probability, score) in offered.items():
            probability *= scale
            children = self.tree.children[token]
            for prefix, total, trail, in_blank, blank_trail, _, _ in self.paths:
                total *= probability
                if total < floor:
                    break
                if token == prefix.token:
                    total, trail = in_blank * probability, blank_trail
                    if total <= floor:
                        continue
                child = children.get(prefix)  # `PrefixTree.child`, without the cost of a call
                if child is None:
                    state, gain = step(prefix.state, token)
                    child = children[prefix] = Prefix(prefix, token, state, gain)
                elif child in by_prefix:
                    continue
                total *= child.factor
                if total >= floor:
                    trail = (trail, token, frame, frame + 1, score)
                    paths.append((child, total, trail, 0.0, None, total, trail))
            paths.sort(key=_TOTAL, reverse=True)
            del paths[self.size :]
            floor = self.margin * paths[0][1]
            # A phrase's boost may yet lift a weak path into a full beam.
            if len(paths) == self.size and not self.has_phrases and paths[-1][1] > floor:
                floor = paths[-1][1]

    def hypotheses(self) -> list[Hypothesis]:
        return self.tree.best_first(
            (prefix, self.log_scale + math.log(total), trail) for prefix, total, trail, *_ in self.paths
        )
