"""Transcripts by id, and matching a system's to the references."""

import logging
import posixpath
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from tfasr import storage
from tfasr.errors import DataError
from tfasr.scoring.scores import Pair
from tfasr.scoring.transcript_files import Row, read_rows

logger = logging.getLogger(__name__)


class Matched(NamedTuple):
    pairs: list[Pair]  # one for each reference, in their order
    missing_ids: list[str]  # references with no hypothesis, which are paired with ""
    extra_ids: list[str]  # hypotheses with no reference


def _text(value: Any, name: str, where: str) -> str:
    if type(value) not in (str, int):
        raise DataError(f"{where}: '{name}' must be text in quotes, not {reprlib.repr(value)}.")
    return str(value)


def _recording_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The ids that a manifest gives rows without one: the file's bare name, or its path where names clash."""
    paths = []
    for row in rows:
        path = posixpath.splitext(str(row.get("audio_filepath") or "").replace("\\", "/").partition("?")[0])[0]
        offset = row.get("offset")
        paths.append(f"{path}@{offset:.3f}" if path and isinstance(offset, int | float) and 0 < offset < 1e12 else path)
    counts = Counter(map(posixpath.basename, paths))
    return [path if counts[posixpath.basename(path)] > 1 else posixpath.basename(path) for path in paths]


class Transcripts:
    """One side of a score. `texts` and `fields` are keyed by id, in the file's order."""

    def __init__(self, rows: Iterable[Row], *, source: str, recognized: bool = False) -> None:
        """With `recognized`, the text is the rows' `pred_text` if they have one."""
        rows = list(rows)
        if not rows:
            raise DataError(f"{source} holds no transcripts.")
        key = "pred_text" if recognized and any("pred_text" in values for _, values in rows) else "text"
        self.source = source
        self.texts: dict[str, str] = {}
        self.fields: dict[str, Mapping[str, Any]] = {}
        lines: dict[str, int] = {}
        repeats = []
        for (line, values), recording in zip(rows, _recording_names(values for _, values in rows), strict=True):
            where = f"{source} line {line}"
            given = values.get("id")
            name = (recording if given in (None, "") else _text(given, "id", where)).strip()
            if not name or key not in values:
                lacking = f"'{key}'" if name else "'id' or 'audio_filepath'"
                raise DataError(f"{where} has no {lacking}, only {reprlib.repr(values)}. Add it, or remove the line.")
            if name in lines:
                repeats.append(f"{reprlib.repr(name)} on lines {lines[name]} and {line}")
            lines[name], self.texts[name], self.fields[name] = line, _text(values[key], key, where), values
        if repeats:
            raise DataError(f"{source} has {len(repeats)} duplicated ids: {_some(repeats)}. Give each row its own.")

    @classmethod
    def read(cls, path: storage.PathLike, *, recognized: bool = False) -> Self:
        """Reads a manifest, a table or Kaldi's `id words` lines, told apart by content."""
        return cls(read_rows(path), source=str(path), recognized=recognized)

    def match(self, hypotheses: "Transcripts") -> Matched:
        """Pairs these references with `hypotheses` by id, and warns of the ids that only one side has."""
        partners = {name: name for name in self.texts if name in hypotheses.texts} or self._by_recording(hypotheses)
        if not partners:
            raise DataError(
                f"No id is in both files: {self.source} has {_some(map(reprlib.repr, self.texts))}, and"
                f" {hypotheses.source} has {_some(map(reprlib.repr, hypotheses.texts))}."
            )
        missing = [name for name in self.texts if name not in partners]
        used = set(partners.values())
        extra = [name for name in hypotheses.texts if name not in used]
        if missing:
            logger.warning("%s lacks %d ids, scored as empty: %s", hypotheses.source, len(missing), _some(missing))
        if extra:
            logger.warning("%s has %d unknown ids, not scored: %s", hypotheses.source, len(extra), _some(extra))
        pairs = [
            Pair(name, text, hypotheses.texts[partners[name]] if name in partners else "", self.fields[name])
            for name, text in self.texts.items()
        ]
        return Matched(pairs, missing, extra)

    def _by_recording(self, hypotheses: "Transcripts") -> dict[str, str]:
        """For the output of `tfasr transcribe`, which knows the audio files and not the manifest's ids."""
        theirs = dict(zip(_recording_names(hypotheses.fields.values()), hypotheses.texts, strict=True))
        ours = dict(zip(_recording_names(self.fields.values()), self.texts, strict=True))
        return {name: theirs[recording] for recording, name in ours.items() if recording and recording in theirs}


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
