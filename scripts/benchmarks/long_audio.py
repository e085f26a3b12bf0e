"""Long recordings and live streams, made by joining a corpus's clips.

    python scripts/benchmarks/long_audio.py joined MODEL DATA [--cases NAME...] [--seed N]
    python scripts/benchmarks/long_audio.py growth MODEL DATA
    python scripts/benchmarks/long_audio.py live MODEL DATA

`joined` counts the errors on the shuffled and joined clips, and on the same sound cut into its clips again. `growth`
times one stereo 44.1 kHz file, and that file ten times over. `live` compares a live stream's errors with those of
`transcribe`, and times the final text on a clock that waits for the audio to be spoken.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from harness import begin, make_parser, peak_memory
from joining import RATE, join

import tfasr
from tfasr.scoring import word_errors
from tfasr.text import normalize

CASES = {
    "plain": {},
    "gaps": {"gaps": (0.0, 3.0), "noise": "hiss", "snr": 25},
    "levels": {"gaps": (0.0, 1.0), "levels": (0, -10, -25)},
    "rumble": {"gaps": (0.0, 2.0), "levels": (0, -10), "noise": "rumble", "snr": 10},
    "music": {"gaps": (0.0, 2.0), "noise": "music"},
    "clatter": {"gaps": (0.0, 2.0), "noise": "clatter"},
}
FILE_RATE = 44_100
PIECE_SECONDS = 0.1


def errors(references: list[str], hypotheses: list[str]) -> int:
    """Each clip is normalized alone on both sides, and then all are scored as one text."""
    reference, hypothesis = (" ".join(normalize(text, "basic") for text in texts) for texts in (references, hypotheses))
    return word_errors(reference, hypothesis).errors


def compare_joined(asr: tfasr.Recognizer, corpus: tfasr.Manifest, options: argparse.Namespace) -> None:
    clips = [utterance.load(RATE) for utterance in corpus]
    for seed, name in enumerate(options.cases, options.seed):
        joined = join(clips, seed, **CASES[name])
        references = [corpus[index].text for index in joined.order]
        apart = asr.transcribe([joined.samples[span] for span in joined.spans], sample_rate=RATE)
        whole = asr.transcribe(joined.samples, sample_rate=RATE)
        counts = errors(references, [whole.text]), errors(references, [transcript.text for transcript in apart])
        print(f"  {name}: {counts[0]} errors joined, {counts[1]} one by one ({counts[0] / max(counts[1], 1):.2f}x)")


def time_growth(asr: tfasr.Recognizer, corpus: tfasr.Manifest, options: argparse.Namespace) -> None:
    for repeats in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            with soundfile.SoundFile(path := Path(folder, "joined.wav"), "w", FILE_RATE, 2, "PCM_16") as file:
                for utterance in list(corpus) * repeats:
                    file.write(np.repeat(utterance.load(FILE_RATE)[:, None], 2, axis=1))
            began = time.perf_counter()
            transcript = asr.transcribe(path)
            seconds = time.perf_counter() - began
        count = errors(list(corpus.texts) * repeats, [transcript.text])
        print(f"  {transcript.duration:.0f} s of audio: {count} errors, {seconds:.1f} s, {peak_memory() / 1e9:.2f} GB")


def time_live(asr: tfasr.Recognizer, corpus: tfasr.Manifest, options: argparse.Namespace) -> None:
    joined = join([utterance.load(RATE) for utterance in corpus], options.seed, gaps=(0.0, 1.0))
    references, size = [corpus[index].text for index in joined.order], round(PIECE_SECONDS * RATE)
    stream, clock, busy, delays = asr.stream(sample_rate=RATE, live=True), 0.0, 0.0, []
    timed_seconds = min(options.draft_seconds, len(joined.samples) / RATE)
    for first in range(0, len(joined.samples), size):
        spoken, began = (first + size) / RATE, time.perf_counter()
        stream.feed(joined.samples[first : first + size])
        if spoken <= timed_seconds:
            finals = [event.transcript for event in stream.events() if event.type == "final"]
            cost = time.perf_counter() - began
            clock, busy = max(clock, spoken) + cost, busy + cost
            delays += [clock - final.words[-1].end for final in finals]
    live, whole = stream.finish(), asr.transcribe(joined.samples, sample_rate=RATE)
    print(f"  {errors(references, [live.text])} errors live, {errors(references, [whole.text])} by transcribe")
    print(
        f"  with drafts, over {timed_seconds:.0f} s: busy {busy / timed_seconds:.0%} of the time; {len(delays)} finals "
        f"came {statistics.median(delays):.2f} s after their last word in the median, and {max(delays):.2f} s at most"
    )


def main() -> None:
    checks = {"joined": compare_joined, "growth": time_growth, "live": time_live}
    parser = make_parser(__doc__, peers=False)
    parser.add_argument("check", choices=checks)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0, help="of the first case's order, gaps and noise")
    parser.add_argument("--draft-seconds", type=float, default=120, help="how long `live` reads drafts and is timed")
    parser.add_argument("--precision")
    options = parser.parse_args()
    begin()
    asr, corpus = tfasr.Recognizer(options.model, precision=options.precision), tfasr.Manifest.read(options.data)
    asr.transcribe(corpus[0])  # tracing is not what is measured
    checks[options.check](asr, corpus, options)


if __name__ == "__main__":
    main()
