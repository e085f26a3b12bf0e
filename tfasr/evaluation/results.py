"""What an evaluation found, and its files."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from tfasr import storage
from tfasr.corpora import Manifest, Utterance
from tfasr.evaluation.report import write_report
from tfasr.scoring import Score


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The first three fields have an entry for each readable clip, in the corpus's order."""

    utterances: Sequence[Utterance]
    hypotheses: Sequence[str]  # as recognized, before normalization
    durations: Sequence[float]
    score: Score
    unreadable: Sequence[str]  # ids
    recognition_seconds: float
    loss: float | None
    loss_utterances: int
    corpus: Sequence[Utterance]  # the unreadable clips too

    def summary(self, *, by: Iterable[str] = ()) -> dict[str, Any]:
        """The score's summary with the loss and the speed, ready for JSON."""
        audio_seconds = sum(self.durations)
        return self.score.summary(by=by) | {
            "unreadable": list(self.unreadable),
            "loss": self.loss,
            "loss_utterances": self.loss_utterances,
            "audio_seconds": audio_seconds,
            "real_time_factor": self.recognition_seconds / audio_seconds if audio_seconds else None,
        }

    def write_hypotheses(self, path: storage.PathLike) -> None:
        """The corpus as a manifest, each row with its `pred_text`. A mark keeps unreadable ones out of `score`."""
        heard = dict(zip(self.utterances, self.hypotheses, strict=True))
        rows = []
        for each in self.corpus:
            extra = {name: value for name, value in each.extra.items() if name != "unreadable"}
            extra |= {"pred_text": heard[each]} if each in heard else {"pred_text": "", "unreadable": True}
            rows.append(dataclasses.replace(each, extra=extra))
        Manifest(rows).write(path)

    def write_report(self, path: storage.PathLike, *, title: str = "Evaluation", by: Iterable[str] = ()) -> None:
        """One HTML page, which holds the audio of the worst utterances."""
        write_report(
            path,
            self.score,
            title=title,
            summary=self.summary(by=by),
            durations=self.durations,
            load_audio=lambda index, sample_rate: self.utterances[index].load(sample_rate),
        )
