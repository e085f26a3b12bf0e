"""Text that needs no audio: transcripts to score or align, a language model's sentences, and phrases."""

import html
import itertools
import logging
import re
from typing import Any

from tfasr import storage
from tfasr.corpora import tables
from tfasr.corpora.fields import is_prediction, roles_of, simplified, to_string
from tfasr.corpora.formats import TextFile, open_text, read_utterances
from tfasr.corpora.locating import is_audio_name
from tfasr.corpora.manifest import as_row
from tfasr.corpora.rows import Row, make_utterances
from tfasr.errors import DataError, excerpt

logger = logging.getLogger(__name__)

_TRN_LINE = re.compile(r"(.*)\( *([^()\s]+) *\)\s*")
_CUE_TIMES = r"[ \t]*[\d:.,]+ *-->.*"
_SRT_OR_SBV_CUE = re.compile(rf"^( *\d+ *\n\n?)?{_CUE_TIMES}|^\d+:\d\d:[\d.]+,\d+:\d\d:[\d.]+ *$", re.M)
_ASS_TEXT = re.compile(r"^Dialogue:(?:[^,\n]*,){9}(.*)", re.M)
_VTT_CUE = re.compile(
    rf"^((?<=\n\n).+\n)?{_CUE_TIMES}|(\AWEBVTT|(?<=\n\n)(NOTE|STYLE|REGION))\b.*(\n(?!.*-->).+)*", re.M
)
_SUBTITLE_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")

Records = list[tuple[int, dict[str, Any]]]  # each row's line number, and its fields under a manifest's names


def read_transcripts(path: storage.PathLike, *, recognized: bool = False, by_line: bool = False) -> Records:
    """Reads references, or with `recognized` hypotheses, whose text may be in `pred_text`.

    With `by_line` the ids count from 1, and each line of plain text is a transcript, an empty line too.
    """
    file = open_text(path)
    if file.format in ("subtitles", "a language model"):
        raise DataError(f"{file.path} holds {file.format}. Give ids and texts, or plain lines with --by-line.")
    rows = file.rows if file.format != "text" else None  # Kaldi's `text` is scored without its wav.scp
    rows = rows or tables.read_table(file.lines, file.path, needs_audio=False)
    if not rows and by_line and file.format != "trn":
        rows = [Row(file.path, number, {"text": line}) for number, line in enumerate(file.lines, 1)]
    records = _records(file, list(rows or _trn_rows(file) or _id_rows(file)), recognized)
    return [(line, row | {"id": str(number)} if by_line else row) for number, (line, row) in enumerate(records, 1)]


def read_sentences(path: storage.PathLike) -> list[str]:
    """Reads the texts of a corpus or of rows without audio, or else the lines of plain text or subtitles."""
    file = open_text(path)
    if rows := file.rows or tables.read_table(file.lines, file.path, needs_audio=False) or _trn_rows(file):
        records = _records(file, list(rows))
        return [to_string(row.get("text"), f"{file.path} line {line}: text") for line, row in records]
    return [row.text for row in read_utterances(file)] if file.format == "a table" else spoken_lines(file)


def read_phrase_file(path: storage.PathLike) -> list[str]:
    """Reads a list of phrases, one a line or with commas, or a table: its column of phrases, or else every cell."""
    file = open_text(path)
    lines = [line.strip(" ") for line in spoken_lines(file) if line.strip() and not line.startswith("# ")]
    is_one_row = len(lines) == 1 and "," in lines[0] and not re.fullmatch("[^,]*, [^,]*", lines[0])  # not Smith, John
    if file.format != "a table" and not is_one_row and not any("\t" in line.strip() for line in lines):
        return [phrase for line in lines for phrase in (line.split(",") if line.count(",") >= 10 else [line])]
    counts = {mark: sum(mark in line for line in lines) for mark in tables.DELIMITERS}
    has_tabs = 3 * counts["\t"] > len(lines) if file.format == "a table" else counts["\t"]
    usual = "\t" if has_tabs or ".tsv" in file.path.lower() else ","
    delimiter = next((mark for mark in ";|" if 3 * counts[mark] > len(lines) and counts[mark] >= counts[usual]), usual)
    rows = [[re.sub(r'^"(.*)"$', r"\1", cell) for cell in row] for _, row in tables.split_rows(lines, delimiter)]
    return _phrase_column(rows)


def _phrase_column(rows: list[list[str]]) -> list[str]:
    """The cells under the header, or with none, all but the weights."""
    widths = [sum(map(bool, row)) for row in rows[:10] if len(rows) > 1 or len(row) <= 3]
    for index in sorted(range(len(widths)), key=lambda index: -widths[index]):  # a header is wider than a title
        # A name that could well be a phrase makes a header only in the first row, or below titles of one cell.
        is_top = index == 0 or max(widths[:index]) == 1 < widths[index]
        for column, name in enumerate(map(simplified, rows[index])):
            if re.fullmatch("(phrase|hotword|keyword)s?" + "|(word|term|text|name)s?" * is_top, name):
                return [row[column] for row in rows[index + 1 :] if column < len(row)]
    return [cell for row in rows for cell in row if len(row) == 1 or not re.fullmatch(r"[\W\d]*(\d[eE][\W\d]+)?", cell)]


def spoken_lines(file: TextFile) -> list[str]:
    """The lines of plain text as they are, or those of subtitles without their numbers, times, notes and markup."""
    if file.format in ("JSON", "a corpus", "a language model"):
        raise DataError(f"{file.path} holds {file.format}. Give a file of plain text.")
    lines = [to_string(line, f"{file.path} line {number}") for number, line in enumerate(file.lines, 1)]
    if file.format == "subtitles":
        lines = _subtitle_lines("\n".join(lines).strip())
    if not any(map(str.strip, lines)):
        raise DataError(f"{file.path} holds no text.")
    return lines


def _subtitle_lines(text: str) -> list[str]:
    if dialogue := _ASS_TEXT.findall(text):
        spoken = re.sub(r"\\[Nn]", "\n", "\n".join(dialogue)).replace("\\h", " ")
    else:
        spoken = (_VTT_CUE if text.startswith("WEBVTT") else _SRT_OR_SBV_CUE).sub("", text)
    lines = [line.strip() for line in html.unescape(_SUBTITLE_MARKUP.sub("", spoken)).split("\n") if line.strip()]
    is_rolling = re.search(r"<[\d:.]+><c>", text)  # YouTube's captions show each line again in the next cues
    return [line for line, _ in itertools.groupby(lines)] if is_rolling else lines


def _records(file: TextFile, rows: list[Row], recognized: bool = False) -> Records:
    """Rows that name audio are a corpus, and get the ids and texts that every other command gives them."""
    if rows and rows[0].values.get(rows[0].field_names().get("audio_filepath", "")):
        utterances = make_utterances(rows, file.folder, file.path, recognized)
        rows = [Row(file.path, utterance.line, as_row(utterance)) for utterance in utterances]
    records = []
    for row in rows:
        renames = {name: role for role, name in roles_of(row.values).items() if role in ("id", "text", "speaker")}
        if predictions := list(filter(is_prediction, row.values)):
            renames["pred_text" if "pred_text" in row.values else predictions[0]] = "pred_text"
        records.append((row.line, {renames.get(name, name): value for name, value in row.values.items()}))
    return records


def _trn_rows(file: TextFile) -> list[Row]:
    """sclite's `words (id)`, or [] if the lines have another form. Unless the name says so, every line must show it."""
    lines = {number: line for number, line in enumerate(file.lines, 1) if line.strip() and not line.startswith(";;")}
    found = {number: match for number, line in lines.items() if ")" in line and (match := _TRN_LINE.fullmatch(line))}
    if file.format != "trn" and len({m[2] for m in found.values() if re.search(r"\d", m[2])}) < max(len(lines), 2):
        return []
    if found and (bad := lines.keys() - found.keys()):
        raise DataError(f"{file.path} line {min(bad)} does not end in its id, as in 'some words (spk1-utt1)'. Add it.")
    return [Row(file.path, number, {"id": match[2], "text": match[1].strip()}) for number, match in found.items()]


def _id_rows(file: TextFile) -> list[Row]:
    """Two columns with no header, or else Kaldi's `id words`."""
    lines = file.lines
    starts = [line.split(maxsplit=1)[0] for line in lines if line.strip()]
    names = (re.split("[|;,]", start)[0] for start in starts)
    words = [name for name in names if not re.search(r"[\d_/\\-]", name) and not is_audio_name(name)]
    if 2 * len(words) > len(starts) and max(map(len, words)) > 1:
        message = "%s: each line's first word, such as %s, is taken as its id. For lines with no ids, add --by-line."
        logger.warning(message, file.path, excerpt(words[0]))
    for delimiter in tables.DELIMITERS:  # ids hold no spaces, except between tabs
        if 2 * sum(delimiter in text for text in (lines if delimiter == "\t" else starts)) > len(starts):
            if delimiter == "\t":  # a line with no tab among them is one of Kaldi's
                lines = [line if "\t" in line else line.strip().replace(" ", "\t", 1) for line in lines]
            layout = tables.Layout(delimiter, 1, ["id", "text"], {"id": "id", "text": "text"})
            return list(tables.read_rows(lines, layout, file.path))
    split = ((number, line.split(maxsplit=1)) for number, line in enumerate(lines, 1) if not line.startswith("# "))
    return [Row(file.path, number, {"id": parts[0], "text": "".join(parts[1:])}) for number, parts in split if parts]
