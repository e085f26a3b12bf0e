"""Hugging Face's Parquet layout: a table in which each row holds its recording, as `{bytes, path}`."""

import contextlib
import fnmatch
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfasr import storage
from tfasr.errors import AudioError, DataError, TfasrError, excerpt

CELL_FIELD = "parquet_v1"  # a row's column and number; the name carries the format's version
_CACHE_BYTES = 512 << 20
_SHARD_NUMBER = re.compile(r"(?i)\d+(-of-\d+)?(-[0-9a-f]{8,})?\.parquet$")

_row_groups: OrderedDict[tuple[Any, ...], tuple[int, Any]] = OrderedDict()  # each one's first row and recordings
_reading = threading.Lock()


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def files_matching(path: str) -> list[str]:
    """The file, or those that a name such as `train-*.parquet` stands for."""
    folder, pattern = storage.parent(storage.absolute(path)), storage.name(path)
    if "*" not in pattern:
        return [storage.absolute(path)]
    if not (names := sorted(name for name in storage.list_dir(folder) if fnmatch.fnmatchcase(name, pattern))):
        raise DataError(f"No file in {folder} is named like {pattern}.")
    return [storage.join(folder, name) for name in names]


def files_in(folder: str) -> list[str]:
    """The Parquet files under a folder, which must be the parts of one set."""
    files = sorted(filter(is_parquet, storage.list_tree(folder)))
    if len(patterns := sorted({_SHARD_NUMBER.sub("*.parquet", file) for file in files})) > 1:
        raise DataError(f"{folder} holds several sets. Name one of them, in quotes: {', '.join(patterns[:20])}.")
    return [storage.absolute(storage.join(folder, file)) for file in files]


def read_rows(path: str) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Each row's plain fields, and the name of its recording. `CELL_FIELD` marks a row that holds the recording."""
    import pyarrow as pa

    with _opened(path) as file:
        schema = file.schema_arrow
        column = _audio_column(schema, path)
        plain = [field.name for field in schema if not (pa.types.is_nested(field.type) or _is_binary(field.type))]
        is_named = bool(column) and "path" in getattr(schema.field(column).type, "names", ())
        number = 0
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, plain + [f"{column}.path"] * is_named)
            embedded = _has_recordings(file, group, column) if column else [False] * table.num_rows
            for values, is_inside in zip(table.to_pylist() or [{} for _ in embedded], embedded, strict=True):
                name = (values.pop(column, None) or {}).get("path") if column else None
                values = {key: _as_json(value) for key, value in values.items()}
                yield values | ({CELL_FIELD: [column, number]} if is_inside else {}), name
                number += 1


def read_recording(path: str, column: str, row: int) -> bytes:
    """A row's recording. Parquet is read by groups of rows, and the latest groups are kept."""
    table = (path, column, None if storage.is_remote(path) else storage.stamp(path))
    with _reading:
        known = (key for key, (first, rows) in _row_groups.items() if key[0] == table and 0 <= row - first < len(rows))
        if (key := next(known, None)) is None:
            with _opened(path) as file:
                ends = np.cumsum([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
                if column not in file.schema_arrow.names or row >= file.metadata.num_rows:
                    raise AudioError(f"{path} has no row {row} in a column {excerpt(column)}. It has changed.")
                key = table, (group := int(np.searchsorted(ends, row, "right")))
                recordings = _recordings(file, group, column)
                _row_groups[key] = int(ends[group]) - len(recordings), recordings
        _row_groups.move_to_end(key)
        while len(_row_groups) > 1 and sum(rows.nbytes for _, rows in _row_groups.values()) > _CACHE_BYTES:
            _row_groups.popitem(last=False)
        first, recordings = _row_groups[key]
    return recordings[row - first].as_py() or b""


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet

    with storage.open_read(path) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file)
        except TfasrError:
            raise
        except (pa.ArrowException, OSError) as error:
            is_pointer = not file.seek(0) and file.read(24) == b"version https://git-lfs."
            remedy = "It is a pointer: run `git lfs pull`." if is_pointer else "Download it again."
            raise DataError(f"{path} is damaged, or is not Parquet ({excerpt(str(error))}). {remedy}") from None


def _is_binary(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _audio_column(schema: Any, path: str) -> str | None:
    """The column of recordings, or None for a table that only names their files."""
    members = {field.name: getattr(field.type, "names", None) or () for field in schema}
    found = [field.name for field in schema if "bytes" in members[field.name] or _is_binary(field.type)]
    if len(found := [name for name in found if name.lower() == "audio"] or found) > 1:
        raise DataError(f"{path} has several columns that may be audio: {', '.join(found)}. Name one 'audio'.")
    if not found and (samples := [name for name, inside in members.items() if "array" in inside]):
        raise DataError(f"'{samples[0]}' of {path} holds bare samples. Cast it to datasets.Audio(), and save it again.")
    return found[0] if found else None


def _recordings(file: Any, group: int, column: str) -> Any:
    values = file.read_row_group(group, [column]).flatten()
    return values[f"{column}.bytes" if f"{column}.bytes" in values.column_names else column]


def _has_recordings(file: Any, group: int, column: str) -> list[bool]:
    """For each row, whether its recording is inside. The statistics usually tell, without reading any."""
    metadata = file.metadata.row_group(group)
    chunks = (metadata.column(index) for index in range(metadata.num_columns))
    statistics = next(chunk.statistics for chunk in chunks if chunk.path_in_schema in (column, f"{column}.bytes"))
    if statistics is not None and statistics.has_null_count and not statistics.null_count:
        return [True] * metadata.num_rows
    return _recordings(file, group, column).is_valid().to_pylist()


def _as_json(value: Any) -> Any:
    """A date or a decimal becomes text, so that a manifest can hold it."""
    return value if value is None or isinstance(value, str | int | float) else str(value)
