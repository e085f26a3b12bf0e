"""Scores a model on DATA as it is, quieter, padded with silence and with a beam, and listens to silence alone.

Usage: python scripts/checks/robustness.py MODEL DATA
"""

import sys

import numpy as np

import tfasr


def main(path: str, data: str) -> None:
    model, manifest = tfasr.load(path), tfasr.Manifest.read(data)
    rate = model.sample_rate
    clips = [utterance.load(rate) for utterance in manifest]

    def heard(recordings: list[np.ndarray], **options: int) -> list[str]:
        return [each.text for each in tfasr.Recognizer(model, **options).transcribe(recordings, sample_rate=rate)]

    plain = heard(clips, beam_size=0)
    conditions = {
        "as recorded": plain,
        "beam 8": heard(clips, beam_size=8),
        "20 dB quieter, in 16 bits": heard([np.rint(clip * 3276.8).astype(np.int16) for clip in clips], beam_size=0),
        "0.5 s of silence either side": heard([np.pad(clip, rate // 2) for clip in clips], beam_size=0),
    }
    for name, texts in conditions.items():
        counts = list(map(tfasr.scoring.word_errors, manifest.texts, texts))
        errors, words = sum(each.errors for each in counts), sum(each.length for each in counts)
        print(f"{name}: {errors} errors in {words} words, {errors / words:.2%}, {texts.count('')} empty")
    for size in (1, 16):
        print(f"the same text at batch {size}: {heard(clips, beam_size=0, batch_size=size) == plain}")

    # Straight into the model, since Recognizer would not even pass it digital silence.
    noise = np.random.default_rng(0).normal(size=(3, 3 * rate)) * [[0], [1e-4], [1e-3]]
    for seconds in (0.3, 1, 3):
        texts = [each.text for each in model.decode({"audio": noise, "audio_length": [int(seconds * rate)] * 3})]
        print(f"{seconds} s of silence, and of hiss at -80 and -60 dB: {texts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
