"""The error rates of a corpus."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tfasr.errors import DataError, suggest
from tfasr.scoring.counts import ErrorCounts, align_words, character_errors, word_errors
from tfasr.scoring.resampling import bootstrap_interval, paired_p_value
from tfasr.text import check_normalization, normalize

NO_VALUE = "(none)"


@dataclass(frozen=True, slots=True)
class Pair:
    """What was said, what was recognized, and the manifest's other fields, such as `speaker`."""

    id: str
    reference: str
    hypothesis: str
    fields: Mapping[str, Any] = field(default_factory=dict)


def fields_of(utterance: Any) -> dict[str, Any]:
    """A corpus's `Utterance` as the row of a manifest."""
    names = ("id", "audio_filepath", "offset", "duration", "text", "speaker")
    return utterance.extra | {name: getattr(utterance, name) for name in names}


def check_field(name: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """Refuses a breakdown by a field that no row has."""
    known = {key for row in rows for key, value in row.items() if value is not None}
    if name not in known:
        hint = suggest(name, known) if known else "They have only ids and text: use a manifest, or add a header."
        raise DataError(f"No reference has a field '{name}' to break the score down by. {hint}")


def _word_totals(counts: ErrorCounts, utterances: int) -> dict[str, Any]:
    return {
        "wer": counts.rate,
        "errors": counts.errors,
        "words": counts.length,
        "substitutions": counts.substitutions,
        "deletions": counts.deletions,
        "insertions": counts.insertions,
        "utterances": utterances,
    }


class Score:
    """Hypotheses against references, with both sides normalized alike.

    Attributes:
        pairs: the normalized pairs, in the order given.
        by_utterance: each pair's word errors.
        words, characters: the totals. Their `rate`s are the WER and the CER.
    """

    def __init__(self, pairs: Iterable[Pair], *, normalization: Iterable[str] = ()) -> None:
        steps = self.normalization = check_normalization(normalization)
        self.pairs = [
            replace(pair, reference=normalize(pair.reference, steps), hypothesis=normalize(pair.hypothesis, steps))
            for pair in pairs
        ]
        if not self.pairs:
            raise DataError("There are no utterances to score.")
        self.by_utterance = [word_errors(pair.reference, pair.hypothesis) for pair in self.pairs]
        self.words = sum(self.by_utterance, ErrorCounts())
        self.characters = sum((character_errors(pair.reference, pair.hypothesis) for pair in self.pairs), ErrorCounts())

    def interval(self) -> tuple[float, float]:
        """The WER's 95% bootstrap interval."""
        return bootstrap_interval([each.errors for each in self.by_utterance], self._lengths())

    def breakdown(self, name: str) -> dict[str, dict[str, Any]]:
        """The word totals for each value of a field, worst first."""
        check_field(name, (pair.fields for pair in self.pairs))
        values = (pair.fields.get(name) for pair in self.pairs)
        return self.totals_by(NO_VALUE if value in (None, "") else str(value) for value in values)

    def totals_by(self, labels: Iterable[str]) -> dict[str, dict[str, Any]]:
        """The word totals of the pairs that share a label, given one for each pair, worst first."""
        groups = defaultdict(list)
        for label, counts in zip(labels, self.by_utterance, strict=True):
            groups[label].append(counts)
        totals = {value: _word_totals(sum(each, ErrorCounts()), len(each)) for value, each in groups.items()}
        return dict(sorted(totals.items(), key=lambda item: (-item[1]["wer"], item[0])))

    def confusions(self) -> Counter[tuple[str, str]]:
        """How often each (said, recognized) error occurs, with "" opposite a deleted or inserted word."""
        alignments = (align_words(pair.reference, pair.hypothesis) for pair in self.pairs)
        return Counter((said, heard) for alignment in alignments for said, heard in alignment if said != heard)

    def compare(self, baseline: "Score") -> dict[str, Any]:
        """A paired test against another system on the same references. A negative difference favours this one."""
        if [(pair.id, pair.reference) for pair in self.pairs] != [(pair.id, pair.reference) for pair in baseline.pairs]:
            raise DataError("A paired test needs both systems scored on the same references, in the same order.")
        gaps = [
            ours.errors - theirs.errors for ours, theirs in zip(self.by_utterance, baseline.by_utterance, strict=True)
        ]
        return {
            "wer": baseline.words.rate,
            "difference": sum(gaps) / max(self.words.length, 1),
            "difference_interval": bootstrap_interval(gaps, self._lengths()),
            "p_value": paired_p_value(gaps),
        }

    def summary(self, *, by: Iterable[str] = ()) -> dict[str, Any]:
        """The totals, and a breakdown for each field in `by`, ready for JSON."""
        summary = _word_totals(self.words, len(self.pairs)) | {
            "wer_interval": self.interval(),
            "cer": self.characters.rate,
            "character_errors": self.characters.errors,
            "characters": self.characters.length,
            "character_substitutions": self.characters.substitutions,
            "character_deletions": self.characters.deletions,
            "character_insertions": self.characters.insertions,
            "wrong_utterances": sum(each.errors > 0 for each in self.by_utterance),
            "normalization": list(self.normalization),
        }
        breakdowns = {name: self.breakdown(name) for name in by}
        return summary | {"by": breakdowns} if breakdowns else summary

    def _lengths(self) -> list[int]:
        return [each.length for each in self.by_utterance]
