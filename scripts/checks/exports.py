"""Checks a trained model's streams and exports against its live text, on every clip of a corpus.

    python scripts/checks/exports.py runs/fsdd_streaming data/fsdd/test.jsonl --minutes 60

Exits with 1 if anything but an int8 export differs on any clip.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tfasr
from tfasr.scoring import Pair, Score

EXPORTS = ("saved_model", "model.tflite", "model.onnx", "int8.tflite", "int8.onnx")

# Loads the way TensorFlow Serving does.
SESSION = """
import json, sys
sys.modules.update(tfasr=None, sentencepiece=None)
import numpy as np, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    serve = tf.compat.v1.saved_model.load(session, ["serve"], "saved_model").signature_def["serving_default"]
    audio, length, text = serve.inputs["audio"].name, serve.inputs["audio_length"].name, serve.outputs["text"].name
    clips = np.load("clips.npz").values()
    print(json.dumps([session.run(text, {audio: clip[None], length: [len(clip)]})[0].decode() for clip in clips]))
"""


def in_pieces(asr: tfasr.Recognizer, clips: list[np.ndarray]) -> list[str]:
    """Streams each clip in pieces of 1 to 4,000 samples, as many of them under 64 as over."""
    random, texts = np.random.default_rng(0), []
    for clip in clips:
        stream, cuts = asr.stream(sample_rate=asr.model.sample_rate), np.cumsum(4000 ** random.random(len(clip)) // 1)
        for piece in np.split(clip, cuts[cuts < len(clip)].astype(int)):
            stream.feed(piece)
        texts.append(stream.finish().text)
    return texts


def long_stream(asr: tfasr.Recognizer, clips: list[np.ndarray], minutes: float) -> None:
    """Prints the processor time of a chunk, and the process's memory (on Linux), in each sixth of one stream."""
    rate, size = asr.model.sample_rate, asr.model.encoder.chunk_samples
    audio = np.concatenate([np.pad(clip, (0, rate // 4)) for clip in clips])
    stream, chunks = asr.stream(sample_rate=rate), max(round(minutes * 60 * rate / size / 6), 1)
    for part in range(6):
        started = time.process_time()
        for index in range(part * chunks, (part + 1) * chunks):
            transcript = stream.feed(audio.take(np.arange(size) + index * size, mode="wrap"))
        milliseconds = (time.process_time() - started) / chunks * 1000
        megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        print(
            f"to minute {transcript.duration / 60:4.0f}: {milliseconds:.2f} ms a chunk, {megabytes:.1f} MB, "
            f"{len(transcript.words)} words",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--python", default=sys.executable, help="runs the SavedModel; needs only TensorFlow")
    parser.add_argument("--minutes", type=float, default=0, help="also follow the cost of a stream this long")
    parser.add_argument("--beam-size", type=int, default=0, help="search, with the model's stored LM and phrases")
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=EXPORTS)
    arguments = parser.parse_args()

    asr, corpus = tfasr.Recognizer(arguments.model, beam_size=arguments.beam_size), tfasr.Manifest.read(arguments.data)
    model, rate = asr.model, asr.model.sample_rate
    clips = [utterance.load(rate) for utterance in corpus]
    live, failed = [each.text for each in asr.transcribe(clips, sample_rate=rate)], []

    def report(name: str, texts: list[str], note: object = "") -> None:
        pairs = [Pair(each.id, each.text, text) for each, text in zip(corpus, texts, strict=True)]
        wer = Score(pairs, normalization=model.tokenizer.normalization).words.rate
        same = sum(ours == theirs for ours, theirs in zip(texts, live, strict=True))
        print(f"{name:26} live text on {same}/{len(live)}  WER {wer:.2%}  {note}", flush=True)
        if same < len(live) and "int8" not in name:
            failed.append(name)

    report("live", live)
    if model.encoder.chunk_samples:
        report("live, streamed", in_pieces(asr, clips))
        if arguments.minutes:
            long_stream(asr, clips, arguments.minutes)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.exports:
            size = model.export(Path(folder, name), quantize="int8" in name, beam_size=arguments.beam_size)
            served = tfasr.Recognizer(Path(folder, name))
            report(name, [each.text for each in served.transcribe(clips, sample_rate=rate)], size)
            if model.encoder.chunk_samples:
                report(f"{name}, streamed", in_pieces(served, clips))
        if "saved_model" in arguments.exports:
            np.savez(Path(folder, "clips.npz"), *clips)
            command = [os.path.abspath(arguments.python), "-c", SESSION]
            report("saved_model, in a session", json.loads(subprocess.check_output(command, cwd=folder)))
    sys.exit(f"Not the live text: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
