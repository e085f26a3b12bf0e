"""The time and memory of a training step with and without `recompute_activations`.

python scripts/benchmarks/recomputing.py
"""

import numpy as np
from harness import Side, begin, make_parser, print_ratios

ENCODERS = {"conformer": ({"width": 176, "blocks": 16}, 4), "whisper": ({"type": "whisper", "blocks": 4}, 1)}


class Training:
    def __init__(self, encoder: dict, rows: int, recompute: bool) -> None:
        import tfasr

        self.model = tfasr.SpeechModel(tfasr.CharacterTokenizer.train(["abc"]), encoder=encoder)
        self.model.compile(recompute_activations=recompute)
        audio = np.random.default_rng(0).normal(0, 0.1, (rows, 15 * 16000)).astype(np.float32)
        labels = {"labels": np.full((rows, 20), 3), "labels_length": np.full(rows, 20)}
        self.batch = {"audio": audio, "audio_length": np.full(rows, audio.shape[1])}, labels
        self.step()

    def step(self) -> None:
        self.model.train_on_batch(*self.batch)


if __name__ == "__main__":
    make_parser(__doc__, peers=False).parse_args()
    begin()
    for name, (encoder, rows) in ENCODERS.items():
        replies = {}
        for label, recompute in (("plain", False), ("recomputed", True)):
            with Side(Training, encoder, rows, recompute) as side:
                replies[label] = side.call("step")
        print_ratios(f"{name}, step", "s", {label: reply.seconds for label, reply in replies.items()})
        print_ratios("peak memory", "MB", {label: reply.peak_memory / 1e6 for label, reply in replies.items()})
