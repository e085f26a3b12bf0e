"""`tfasr data label`, `cut` and `split`: from raw recordings to training sets."""

import collections
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tfasr
from tfasr import storage
from tfasr.cli.arguments import Channel, Channels, Data, ModelOrExport, Precision, parse_channel
from tfasr.cli.console import progress, show
from tfasr.cli.decoding_flags import decoding_files, decoding_overrides, with_decoding_flags
from tfasr.cli.path_checks import check_output_folder, check_outputs, check_recording
from tfasr.errors import AudioError, ConfigError, DataError, excerpt

if TYPE_CHECKING:
    from tfasr.corpora import Utterance

logger = logging.getLogger(__name__)

_MOST_NAMED = 20

Output = Annotated[str, typer.Option(metavar="OUT.jsonl", help="The manifest to write. No audio is copied.")]
MaxSeconds = Annotated[float, typer.Option(min=2, max=600, metavar="S", help="The longest clip.")]


@with_decoding_flags()
def label(
    model: ModelOrExport,
    audio: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Recordings, folders or corpora.")],
    output: Output,
    min_confidence: Annotated[
        float, typer.Option(min=0, max=1, metavar="X", help="Leave out clips of a lower confidence.")
    ] = 0.0,
    max_seconds: MaxSeconds = 20.0,
    channel: Channels = None,
    precision: Precision = "float32",
    **flags: Any,
) -> None:
    """Make clips of unlabelled audio. It is cut at its pauses, and each clip gets a model's text and confidence."""
    from tfasr.corpora.recordings import find_recordings

    if any(path == "-" or storage.is_device(path) for path in audio):
        raise ConfigError("A manifest names its audio, so this takes files, not a pipe.")
    if len(audio) == 1 and "*" not in audio[0]:
        check_recording(audio[0])
    chosen_channel, decoding, recordings = parse_channel(channel), decoding_overrides(**flags), find_recordings(audio)
    check_outputs([output], [model, *audio, *{recording.path for recording in recordings}, *decoding_files(flags)])
    names = collections.Counter(recording.name for recording in recordings)
    recordings = [
        one._replace(name=f"{one.name}-{at}") if names[one.name] > 1 else one for at, one in enumerate(recordings)
    ]

    from tfasr.preparing.labelling import label_recordings

    recognizer = tfasr.Recognizer(model, max_seconds=max_seconds, precision=precision, **decoding)
    if min_confidence and not recognizer.has_word_times:
        raise ConfigError("This model gives text without confidence. Drop --min-confidence.")
    kept: list[Utterance] = []
    unsure: list[Utterance] = []
    failures = 0
    try:
        for clips in progress(
            label_recordings(recognizer, recordings, channel=chosen_channel), "Labelling", len(recordings)
        ):
            if isinstance(clips, AudioError):
                if len(recordings) == 1:
                    raise clips
                logger.error("%s", clips)
                failures += 1
                continue
            for clip in clips:
                (kept if clip.extra.get("confidence", 1) >= min_confidence else unsure).append(clip)
    except BaseException:
        if kept and not storage.is_device(output):
            _write(kept, unfinished := ".unfinished".join(os.path.splitext(output)))
            logger.warning("Stopped. The clips so far are in %s.", unfinished)
        raise
    if not kept:
        best = max((clip.extra["confidence"] for clip in unsure), default=None)
        raise DataError(
            f"No clip is confident enough: the best has {best:g}. Lower --min-confidence."
            if best is not None
            else "The model hears no speech in any recording that can be read."
        )
    _write(kept, output)
    show(f"{output}: {_amount(kept)}." + f" Below the confidence {min_confidence:g}: {_amount(unsure)}." * bool(unsure))
    if failures:
        logger.error("%d of %d recordings could not be read.", failures, len(recordings))
        raise typer.Exit(1)


@with_decoding_flags()
def cut(
    model: ModelOrExport,
    audio: Annotated[str, typer.Argument(help="The recording: a path or URL.")],
    transcript: Annotated[str, typer.Argument(help="What is said, more or less: plain text or subtitles.")],
    output: Output,
    max_seconds: MaxSeconds = 20.0,
    tolerance: Annotated[
        int, typer.Option(min=0, metavar="N", help="Letters in one place that the model may hear otherwise.")
    ] = 3,
    channel: Channel = None,
    precision: Precision = "float32",
    **flags: Any,
) -> None:
    """Make clips of a recording and its transcript. Those whose text and speech disagree are dropped and counted."""
    from tfasr.corpora.formats import open_text
    from tfasr.corpora.transcript_files import spoken_lines

    lines, decoding = spoken_lines(open_text(transcript)), decoding_overrides(**flags)
    check_recording(audio)
    if storage.is_device(audio):
        raise ConfigError("A manifest names its audio, so this takes a file, not a pipe.")
    check_outputs([output], [model, audio, transcript, *decoding_files(flags)])

    from tfasr.preparing.cutting import cut_recording

    recognizer = tfasr.Recognizer(model, precision=precision, **decoding)
    cuts = cut_recording(recognizer, audio, lines, max_seconds=max_seconds, tolerance=tolerance, channel=channel)
    for row in cuts.dropped[:_MOST_NAMED]:
        written, heard = excerpt(row.text), excerpt(row.extra["heard"])
        logger.info(
            "Dropped at %.1f s, as %s. Written: %s. Heard: %s.", row.offset, row.extra["reason"], written, heard
        )
    if not cuts.clips:
        raise DataError(
            f"No part of {transcript} agrees with what the model hears in {audio}. "
            "Check that they belong together, and that the model knows the language."
        )
    _write(cuts.clips, output)
    show(f"{output}: {_amount(cuts.clips)} of {_minutes(cuts.duration)}. Dropped: {_amount(cuts.dropped)}.")


def split(
    data: Data,
    folder: Annotated[str, typer.Argument(help="Where train.jsonl, dev.jsonl and test.jsonl go.")],
    by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="What no two sets share. By default speaker, or with none, recording."),
    ] = None,
    dev: Annotated[float, typer.Option(metavar="SHARE", help="The dev set's share of the audio.")] = 0.1,
    test: Annotated[float, typer.Option(metavar="SHARE", help="The test set's share of the audio.")] = 0.1,
    seed: Annotated[int, typer.Option(min=0, help="Another one gives another split.")] = 0,
) -> None:
    """Divide a corpus into train, dev and test. They share no speaker."""
    from tfasr.corpora import Manifest
    from tfasr.corpora.splitting import split_corpus

    check_output_folder(folder)
    manifest = Manifest.read(data)
    sets = split_corpus(manifest, by=by, dev=dev, test=test, seed=seed)
    paths = {name: storage.join(folder, f"{name}.jsonl") for name in sets}
    check_outputs(paths.values(), [manifest])
    for name, rows in sets.items():
        copy = storage.keep_copy(paths[name]) if storage.exists(paths[name]) else None
        _write(rows, paths[name])
        if copy and storage.read_bytes(copy) == storage.read_bytes(paths[name]):
            storage.remove(copy)
        elif copy:
            logger.warning("%s held another set, which is now in %s.", paths[name], copy)
        show(f"{paths[name]}: {_amount(rows)}")


def _write(rows: Sequence["Utterance"], path: str) -> None:
    tfasr.Manifest(row.without_secrets() for row in rows).write(path)


def _amount(rows: Sequence["Utterance"]) -> str:
    clips = f"{len(rows):,} clip{'s' * (len(rows) != 1)}"
    return (
        f"{clips}, {_minutes(sum(row.duration or 0 for row in rows))}" if any(row.duration for row in rows) else clips
    )


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:,.1f} min" if seconds >= 60 else f"{seconds:.1f} s"
