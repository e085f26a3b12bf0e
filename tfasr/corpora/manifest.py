"""A list of utterances, read from any corpus and written as JSON Lines."""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, overload

from tfasr import storage
from tfasr.corpora.formats import read_utterances
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError


class Manifest(Sequence[Utterance]):
    """Utterances in order. `source` names them in messages."""

    def __init__(self, utterances: Iterable[Utterance], *, source: str = "the manifest") -> None:
        self._utterances = list(utterances)
        self.source = source

    @classmethod
    def read(cls, path: storage.PathLike) -> Self:
        """Reads a manifest, a table or a corpus's folder, whose format is told from its content. No audio is opened."""
        utterances = read_utterances(storage.join(path))
        if not utterances:
            raise DataError(f"{path} holds no utterances.")
        return cls(utterances, source=storage.join(path))

    def write(self, path: storage.PathLike) -> None:
        """Writes JSON Lines. Audio under the new file's folder gets a relative path, so the two can move together."""
        folder = storage.parent(storage.absolute(path)).rstrip("/") + "/"
        opener: Any = gzip.open if storage.name(path).endswith(".gz") else open
        # JSON can hold half a surrogate pair, which UTF-8 cannot. It goes back as the escape it came from.
        with storage.staged(path) as staged, opener(staged, "wt", encoding="utf-8", errors="backslashreplace") as file:
            for utterance in self:
                file.write(json.dumps(as_row(utterance, folder), ensure_ascii=False) + "\n")

    @property
    def texts(self) -> list[str]:
        return [utterance.text for utterance in self._utterances]

    @overload
    def __getitem__(self, index: int) -> Utterance: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> Utterance | Self:
        if isinstance(index, slice):
            return type(self)(self._utterances[index], source=self.source)
        return self._utterances[index]

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self._utterances)

    def __len__(self) -> int:
        return len(self._utterances)

    def __repr__(self) -> str:
        return f"<Manifest of {len(self)} utterances from {self.source}>"


def as_row(utterance: Utterance, folder: str = "") -> dict[str, Any]:
    """The utterance as a manifest in `folder` holds it."""
    known = {
        "id": utterance.id,
        "audio_filepath": storage.absolute(utterance.audio_filepath).removeprefix(folder),
        "audio_channel": utterance.channel,
        "offset": utterance.offset,
        "duration": utterance.duration,
        "text": utterance.text,
        "speaker": utterance.speaker,
    }
    row = {name: value for name, value in known.items() if value is not None}
    return row | {name: value for name, value in utterance.extra.items() if name not in known}
