"""A list of utterances, read from any corpus and written as JSON Lines."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, overload

from tfasr import storage
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError


class Manifest(Sequence[Utterance]):
    """Utterances in order. `source` names them in messages."""

    def __init__(self, utterances: Iterable[Utterance], *, source: str = "the manifest") -> None:
        self._utterances = list(utterances)
        self.source = source

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a manifest."""
        source = os.fspath(path)
        folder = storage.parent(storage.absolute(source))
        utterances = []
        seen: Counter[str] = Counter()
        for number, line in enumerate(storage.read_lines(source), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                audio, text = row.pop("audio_filepath"), row.pop("text")
            except (ValueError, KeyError, TypeError, AttributeError):
                raise DataError(f"{source} line {number}: expected JSON with audio_filepath and text.") from None
            name = row.pop("id", None)
            if name is None:
                name = os.path.splitext(os.path.basename(audio))[0]
                seen[name] += 1
                name += f"#{seen[name]}" if seen[name] > 1 else ""
            if "://" not in audio and not os.path.isabs(audio):
                audio = storage.join(folder, audio)
            optional = [row.pop(key, None) for key in ("duration", "offset", "speaker")]
            utterances.append(Utterance(str(name), audio, text, *optional, dict(row), None, source, number))  # type: ignore
        return cls(utterances, source=source)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON Lines. Audio under the new file's folder gets a relative path, so the two can move together."""
        folder = storage.parent(storage.absolute(path)).rstrip("/") + "/"
        with storage.staged(path) as staged, open(staged, "w", encoding="utf-8") as file:
            for utterance in self:
                row = utterance.to_row() | {"audio_filepath": utterance.audio_filepath.removeprefix(folder)}
                file.write(json.dumps(row, ensure_ascii=False) + "\n")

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
