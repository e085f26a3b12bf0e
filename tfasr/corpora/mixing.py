"""Several corpora as one training set."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfasr import storage
from tfasr.config.data import Corpus, parse_corpora
from tfasr.corpora.manifest import Manifest
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError

logger = logging.getLogger(__name__)


class Mixture(Manifest):
    """The utterances of all `corpora`. With `weights`, each corpus gives that share of an epoch's clips."""

    corpora: Sequence[Manifest] = ()
    weights: Sequence[float] = ()

    def repeats(self, usable: Sequence[Utterance]) -> np.ndarray | None:
        """How often each usable clip comes in an epoch, on average. An epoch keeps its number of clips."""
        if not self.weights:
            return None
        numbers = {id(row): number for number, corpus in enumerate(self.corpora) for row in corpus}
        corpus_of = np.array([numbers[id(row)] for row in usable])
        counts, shares = np.bincount(corpus_of, minlength=len(self.corpora)), np.divide(self.weights, sum(self.weights))
        for corpus, count, share in zip(self.corpora, counts, shares, strict=True):
            if not count:
                raise DataError(f"{corpus.source} has no usable clip. Remove it from data.train.")
            times = share * len(usable) / count
            logger.info("%s gives %.3g%% of the clips, each %.3g times an epoch.", corpus.source, 100 * share, times)
        return (shares * len(usable) / counts)[corpus_of]


def read_corpora(corpora: Any) -> Manifest:
    """Reads a path, or a list or dict of paths or of `{path, weight}`, as a recipe's `data.train` gives them."""
    if isinstance(corpora, str | os.PathLike):
        return Manifest.read(corpora)
    entries = corpus_list(corpora)
    manifests = [Manifest.read(entry.path) for entry in entries]
    source = " + ".join(storage.join(entry.path) for entry in entries)
    mixture = Mixture((row for manifest in manifests for row in manifest), source=source)
    mixture.corpora = manifests
    if any(entry.weight for entry in entries):
        mixture.weights = [entry.weight or 1.0 for entry in entries]
    return mixture


def corpus_list(corpora: Any) -> list[Corpus]:
    parsed = parse_corpora(corpora)
    if isinstance(parsed, str):
        return [Corpus(path=parsed)]
    return list(parsed.values() if isinstance(parsed, Mapping) else parsed)
