"""wav2vec 2.0 base in float32, one clip at a time, beside transformers on PyTorch.

    python scripts/benchmarks/wav2vec2.py DATA [--max-clips N] [--int8 FILE.tflite]

Each side is timed from samples in memory to text, and the sides take turns on every clip.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
from harness import Side, begin, make_parser, peer_python, print_ratios

RATE = 16000


class Recognition:
    def read(self, path: str) -> None:
        self.samples = np.load(path)


class Tfasr(Recognition):
    def __init__(self, model: str) -> None:
        import tfasr

        self.recognizer = tfasr.Recognizer(model, max_seconds=3600)  # whole, like the peer

    def transcribe(self) -> str:
        return self.recognizer.transcribe(self.samples, sample_rate=RATE).text

    def save_logits(self, path: str) -> None:
        model = self.recognizer.model
        encoded, length = model.encode({"audio": self.samples[None], "audio_length": [len(self.samples)]})
        np.save(path, model.head().frame_logits(encoded)[0, : length[0]])

    def export(self, path: str) -> None:
        self.recognizer.model.export(path, quantize=True)


class Transformers(Recognition):
    def __init__(self, model: str) -> None:
        import transformers

        self.processor = transformers.Wav2Vec2Processor.from_pretrained(model)
        self.model = transformers.Wav2Vec2ForCTC.from_pretrained(model).float().eval()

    def transcribe(self) -> str:
        import torch

        with torch.inference_mode():
            inputs = self.processor(self.samples, sampling_rate=RATE, return_tensors="pt")
            self.logits = self.model(**inputs).logits[0]
        return self.processor.decode(self.logits.argmax(-1))

    def save_logits(self, path: str) -> None:
        np.save(path, self.logits.numpy())


def logit_difference(sides: list[Side], path: str) -> float:
    """On the clip just transcribed. The columns agree, since the checkpoint's blank is id 0 too."""
    logits = []
    for side in sides:
        side.call("save_logits", path)
        logits.append(np.load(path))
    return float(np.abs(logits[0] - logits[1]).max())


def compare(sides: dict[str, Side], data: str, max_clips: int | None, logit_clips: int, folder: Path) -> None:
    from tfasr.corpora import Manifest
    from tfasr.scoring import word_errors

    manifest, clip = Manifest.read(data)[:max_clips], str(folder / "clip.npy")
    replies, audio_seconds, differences = [], 0.0, []
    for utterance in manifest:
        np.save(clip, samples := utterance.load(RATE))
        audio_seconds += len(samples) / RATE
        for side in sides.values():
            side.call("read", clip)
            if not replies:  # warm-up
                side.call("transcribe")
        replies.append({name: side.call("transcribe") for name, side in sides.items()})
        if len(differences) < logit_clips:
            differences.append(logit_difference([sides["transformers"], sides["tfasr"]], str(folder / "logits.npy")))

    print(f"{len(manifest)} clips, {audio_seconds:.0f} s of audio")
    seconds = {name: sum(each[name].seconds for each in replies) for name in sides}
    print_ratios("all clips", "s", seconds)
    print_ratios("peak memory", "MB", {name: reply.peak_memory / 1e6 for name, reply in replies[-1].items()})
    for name in sides:
        counts = sum(
            word_errors(row.text.upper(), each[name].value) for row, each in zip(manifest, replies, strict=True)
        )
        ratio = np.median([each["transformers"].seconds / each[name].seconds for each in replies])
        differing = sum(each[name].value.split() != each["transformers"].value.split() for each in replies)
        print(
            f"  {name}: {audio_seconds / seconds[name]:.1f} times real time, median clip {ratio:.2f}x, "
            f"{counts.errors} errors in {counts.length} words, other text than the peer's on {differing} clips"
        )
    if differences:
        print(f"  largest logit difference on the first {len(differences)} clips: {max(differences):.5f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", help="a manifest or corpus")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a Hugging Face name or folder")
    parser.add_argument("--max-clips", type=int)
    parser.add_argument("--logit-clips", type=int, default=10, help="how many run again to compare the logits")
    parser.add_argument("--int8", metavar="FILE", help="also time this .tflite or .onnx export, made if it is missing")
    options = parser.parse_args()
    begin()
    python = peer_python("transformers", options.peers)
    if options.int8 and not os.path.exists(options.int8):
        with Side(Tfasr, options.model) as exporter:
            exporter.call("export", options.int8)
    with contextlib.ExitStack() as stack:
        sides = {
            "transformers": stack.enter_context(Side(Transformers, options.model, python=python)),
            "tfasr": stack.enter_context(Side(Tfasr, options.model)),
        }
        if options.int8:
            sides["int8"] = stack.enter_context(Side(Tfasr, options.int8))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        compare(sides, options.data, options.max_clips, options.logit_clips, folder)


if __name__ == "__main__":
    main()
