"""Arguments that stand for words: a list of phrases, a transcript, or a language model's sentences."""

import re
from collections.abc import Iterable

from tfasr import storage
from tfasr.errors import DataError

_CORPUS_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|scp|fileids|transcription|trans\.txt)(\.gz)?$", re.IGNORECASE)
_CORPUS_LINE = re.compile(r'^\s*(\[\s*)?\{\s*"|audio_filepath|\w\.(wav|flac|mp3|ogg|opus|m4a|sph)\b', re.IGNORECASE)
_NOT_PLAIN_TEXT = {"JSON": re.compile(r'\s*(\[\s*)?\{\s*"'), "a language model": re.compile(r"\s*\\data\\\s*$")}
_PHRASE_FILE_NAME = re.compile(r"\.(txt|lst|list|csv|tsv|gz|jsonl?)$", re.IGNORECASE)
_PHRASE_COLUMN = re.compile(r"(phrase|(hot|key)?word|term|text|name)s?", re.IGNORECASE)


def read_transcript(path: str) -> str:
    return "\n".join(_plain_lines(path))


def read_sentences(path: str, normalization: tuple[str, ...]) -> list[str]:
    """The transcripts of a corpus, or else the lines of a text file."""
    from tfasr.corpora import Manifest
    from tfasr.text import normalize

    lines = Manifest.read(path).texts if _is_corpus(path) else _plain_lines(path)
    texts = [text for line in lines if (text := normalize(line, normalization))]
    if not texts:
        raise DataError(f"{path} holds no text.")
    return texts


def read_phrases(flag: str) -> tuple[str, ...]:
    """Those in a file, or else those that the flag itself lists."""
    phrases = _plain_lines(flag) if _is_phrase_file(flag) else flag.split(",")
    if table := re.search(r"\.(csv|tsv)(\.gz)?$", flag.lower()):
        phrases = _table_phrases(phrases, table[1])
    return tuple(phrase.strip() for phrase in phrases if phrase.strip())


def _plain_lines(path: str) -> list[str]:
    lines = list(storage.read_lines(path))
    if not (first := _first_filled(lines)):
        raise DataError(f"{path} holds no text.")
    for kind, start in _NOT_PLAIN_TEXT.items():
        if start.match(first):
            raise DataError(f"{path} holds {kind}. Give a file of plain text.")
    return lines


def _first_filled(lines: Iterable[str]) -> str:
    return next(filter(str.strip, lines), "")


def _is_corpus(path: str) -> bool:
    if storage.is_dir(path) or _CORPUS_NAME.search(path):
        return True
    if storage.name(path) == "text" and storage.exists(storage.join(storage.parent(storage.absolute(path)), "wav.scp")):
        return True
    return bool(_CORPUS_LINE.search(_first_filled(storage.read_lines(path))))


def _is_phrase_file(flag: str) -> bool:
    """A mistyped path must be an error and not a phrase, while "AC/DC" and a folder's bare name are phrases."""
    if _PHRASE_FILE_NAME.search(flag):
        return True
    if not flag or "," in flag:
        return False
    if "/" in flag:
        return storage.is_remote(flag) or storage.is_dir(storage.parent(flag))
    return storage.exists(flag) and not storage.is_dir(flag)


def _table_phrases(lines: list[str], kind: str) -> list[str]:
    """The column that a header names, or else every cell but the numbers beside a phrase."""
    from tfasr.corpora.cells import split_cells

    delimiter = "\t" if kind == "tsv" else ";" if all(";" in line for line in lines if line) else ","
    rows = [[re.sub(r'^"(.*)"$', r"\1", cell) for cell in cells] for _, cells in split_cells(lines, delimiter)]
    for column, name in enumerate(rows[0] if rows else ()):
        if _PHRASE_COLUMN.fullmatch(name):
            return [cells[column] for cells in rows[1:] if column < len(cells)]
    return [cell for cells in rows for cell in cells if len(cells) == 1 or any(map(str.isalpha, cell))]
