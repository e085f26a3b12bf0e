"""How good the clips of `tfasr data label` and `tfasr data cut` are.

    python scripts/benchmarks/preparing.py confidence MODEL CORPUS...
    python scripts/benchmarks/preparing.py cut MODEL CORPUS [--seeds N...]

`confidence` labels each corpus anew, and compares the confidences with the real errors. `cut` joins the clips, removes
two lines from their transcript and adds a wrong one, and checks each resulting clip against where the lines really are.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from harness import begin, make_parser
from joining import RATE, join

import tfasr
from tfasr.corpora.recordings import Recording
from tfasr.preparing.cutting import cut_recording
from tfasr.preparing.labelling import label_recordings
from tfasr.scoring import word_errors
from tfasr.text import normalize

WRONG_LINE = "THE COMMITTEE WILL MEET AGAIN ON THE FIRST OF THE MONTH TO HEAR WHAT HE HAS TO SAY"
EDGE_SECONDS = 0.35  # a corpus's clips begin and end with about this much silence


def rank_errors(asr: tfasr.Recognizer, corpus: tfasr.Manifest, options: argparse.Namespace) -> None:
    rows = []
    for row, clips in zip(corpus, label_recordings(asr, [Recording(row, row.id) for row in corpus]), strict=True):
        if len(clips) == 1:
            counts = word_errors(normalize(row.text, "english"), normalize(clips[0].text, "english"))
            rows.append((clips[0].extra["confidence"], counts.errors, counts.length))
    confidence, errors, words = np.array(sorted(rows, key=lambda row: -row[0])).T
    right, wrong = confidence[errors == 0], confidence[errors > 0]
    area = np.mean(np.sign(right[:, None] - wrong)) / 2 + 0.5
    print(f"  {corpus.source}: a right clip ranks above a wrong one in {area:.0%} of pairs")
    for share in (1, 0.75, 0.5, 0.25):
        kept = round(share * len(rows))
        rate = errors[:kept].sum() / words[:kept].sum()
        print(f"    the surest {share:.0%}, from {confidence[kept - 1]:.2f}: {rate:.1%} WER")


def check_cuts(asr: tfasr.Recognizer, corpus: tfasr.Manifest, options: argparse.Namespace) -> None:
    recordings = [row.load(RATE) for row in corpus]
    for seed in options.seeds:
        joined = join(recordings, seed)
        *removed, added = np.random.default_rng(seed).choice(len(corpus), 3, replace=False).tolist()
        said = [corpus[index].text for index in joined.order]
        lines = [
            line for at, text in enumerate(said) for line in [WRONG_LINE] * (at == added) + [text] * (at not in removed)
        ]
        with tempfile.TemporaryDirectory() as folder:
            soundfile.write(path := str(Path(folder, "joined.wav")), joined.samples, RATE)
            cuts = cut_recording(asr, path, lines)
        spans = np.array([(span.start, span.stop) for span in joined.spans]) / RATE
        wrong = [clip for clip in cuts.clips if not is_right(clip, said, spans, removed)]
        transcribed = sum(len(text.split()) for at, text in enumerate(said) if at not in removed)
        words = sum(len(clip.text.split()) for clip in cuts.clips) / transcribed
        seconds = sum(clip.duration for clip in cuts.clips) / np.diff(np.delete(spans, removed, 0)).sum()
        print(
            f"  seed {seed}: {len(cuts.clips)} clips, {len(wrong)} wrong; {words:.1%} of words, {seconds:.1%} of time"
        )
        for clip in wrong + cuts.dropped * options.verbose:
            print(f"    {clip.offset:.1f} s +{clip.duration:.1f}: {clip.text} | {clip.extra.get('heard', 'WRONG')}")


def is_right(clip: tfasr.Utterance, said: list[str], spans: np.ndarray, removed: list[int]) -> bool:
    """Its text is a run of the lines that it overlaps, reaches into each of them, and none was removed."""
    inside = np.minimum(spans[:, 1], clip.offset + clip.duration) - np.maximum(spans[:, 0], clip.offset)
    lines = np.flatnonzero(inside > EDGE_SECONDS)
    words = [(line, word) for line in lines for word in said[line].split()]
    count = len(clip.text.split())
    runs = (words[first : first + count] for first in range(len(words)))
    return not set(lines) & set(removed) and any(
        [word for _, word in run] == clip.text.split() and {line for line, _ in run} == set(lines) for run in runs
    )


def main() -> None:
    checks = {"confidence": rank_errors, "cut": check_cuts}
    parser = make_parser(__doc__, peers=False)
    parser.add_argument("check", choices=checks)
    parser.add_argument("model")
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the order, and of the changed lines")
    parser.add_argument("--verbose", action="store_true", help="print the dropped clips too")
    options = parser.parse_args()
    begin()
    asr = tfasr.Recognizer(options.model)
    for corpus in options.corpora:
        checks[options.check](asr, tfasr.Manifest.read(corpus), options)


if __name__ == "__main__":
    main()
