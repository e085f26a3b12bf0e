"""The training step and greedy recognition of `conformer_ctc_small`, beside the same architecture in TensorFlowASR.

    python scripts/benchmarks/conformer.py [--parts training recognition] [--repeats N]

Weights and audio are random. Both train in float32 with dropout, SpecAugment and AdamW with clipping, without XLA.
The time to the first result covers building, compiling and tracing, but not imports.
"""

import math
import sys
from pathlib import Path

import numpy as np
from harness import Side, begin, make_parser, peer_python, print_ratios, take_turns

RATE, VOCABULARY, LABELS_A_SECOND = 16000, 256, 6.25
WIDTH, HEADS, KERNEL = 176, 4, 31
METHODS = {"training": "train", "recognition": "recognize"}


def random_batch(clips: int, seconds: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Audio and its lengths, then labels and theirs."""
    random, samples, count = np.random.default_rng(0), round(seconds * RATE), round(seconds * LABELS_A_SECOND)
    audio = random.normal(0, 0.1, (clips, samples)).astype(np.float32)
    labels = random.integers(2, VOCABULARY, (clips, count), np.int32)
    return audio, np.full(clips, samples, np.int32), labels, np.full(clips, count, np.int32)


class Tfasr:
    def __init__(self, clips: int, seconds: float, blocks: int) -> None:
        import tfasr.models

        audio, audio_length, labels, labels_length = random_batch(clips, seconds)
        self.inputs = {"audio": audio, "audio_length": audio_length}
        self.y_true = {"labels": labels, "labels_length": labels_length}
        self.tokenizer = tfasr.CharacterTokenizer(["", "", *(chr(0x4E00 + each) for each in range(VOCABULARY - 2))])
        self.blocks = blocks

    def build(self) -> int:
        import tfasr

        self.model = tfasr.SpeechModel.from_preset("conformer_ctc_small", tokenizer=self.tokenizer, blocks=self.blocks)
        return sum(math.prod(weight.shape) for weight in self.model.trainable_weights)

    def train(self) -> float:
        if not self.model.compiled:
            self.model.compile()
        return float(self.model.train_on_batch(self.inputs, self.y_true, return_dict=True)["loss"])

    def recognize(self) -> int:
        return len(self.model.decode(self.inputs))


class TensorFlowAsr:
    def __init__(self, clips: int, seconds: float, blocks: int) -> None:
        import tensorflow as tf
        from tensorflow_asr import schemas

        audio, audio_length, labels, labels_length = map(tf.constant, random_batch(clips, seconds))
        self.inputs = schemas.TrainInput(audio, audio_length, tf.pad(labels, [[0, 0], [1, 0]]), labels_length + 1)
        self.y_true = schemas.TrainLabel(labels, labels_length)
        self.clips, self.blocks = clips, blocks

    def build(self) -> int:
        import tensorflow as tf
        from tensorflow_asr import schemas
        from tensorflow_asr.models.ctc.conformer import Conformer

        masks = {"freq_masking": {"num_masks": 2}, "time_masking": {"num_masks": 5, "p_upperbound": 0.05}}
        self.model = Conformer(
            blank=0,
            vocab_size=VOCABULARY,
            speech_config={"normalize_zscore": True, "augmentation_config": {"feature_augment": masks}},
            encoder_subsampling={
                "class_name": "tensorflow_asr.models.layers.subsampling>Conv2dSubsampling",
                "config": {"filters": [WIDTH, WIDTH], "strides": [2, 2], "kernels": [3, 3]},
            },
            encoder_dmodel=WIDTH,
            encoder_num_blocks=self.blocks,
            encoder_num_heads=HEADS,
            encoder_head_size=WIDTH // HEADS,
            encoder_kernel_size=KERNEL,
            # Its defaults differ from the preset in these three, and the L2 penalty would be extra work.
            encoder_mhsam_use_attention_bias=True,
            encoder_convm_dw_norm_type="layer",
            kernel_regularizer=None,
        )
        self.model.make(batch_size=self.clips)

        def greedy(audio: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            return self.model.recognize(schemas.PredictInput(audio, length)).tokens

        self.greedy = tf.function(greedy)
        return sum(math.prod(weight.shape) for weight in self.model.trainable_weights)

    def train(self) -> float:
        import keras

        if not self.model.compiled:
            self.model.compile(optimizer=keras.optimizers.AdamW(1e-5, global_clipnorm=5.0), jit_compile=False)
            self.model.make_train_function()
        # What `fit` calls for each batch.
        return float(self.model.train_function([(self.inputs, self.y_true)])["loss"])

    def recognize(self) -> int:
        return len(self.greedy(self.inputs.inputs, self.inputs.inputs_length).numpy())


def compare(method: str, sizes: tuple[int, float, int], python: Path, repeats: int) -> None:
    with Side(TensorFlowAsr, *sizes, python=python) as theirs, Side(Tfasr, *sizes) as ours:
        sides = {"TensorFlowASR": theirs, "tfasr": ours}
        built = take_turns(sides, "build", 1)
        counts = [reply.value for reply in built.values()]
        print(f"  parameters: TensorFlowASR {counts[0]:,}, tfasr {counts[1]:,}")
        if not math.isclose(*counts, rel_tol=0.02):
            sys.exit("The models differ by more than 2% in size, so they are not the same architecture.")
        first = take_turns(sides, method, 1)
        print_ratios("first result", "s", {name: built[name].seconds + first[name].seconds for name in sides})
        take_turns(sides, method, 1)
        steady = take_turns(sides, method, repeats)
    if not all(math.isfinite(reply.value) for reply in steady.values()):
        sys.exit(f"A loss is not finite: {steady}")
    print_ratios("one batch", "ms", {name: 1000 * reply.seconds for name, reply in steady.items()})
    print_ratios("peak memory", "MB", {name: reply.peak_memory / 1e6 for name, reply in steady.items()})


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--blocks", type=int, default=16, help="fewer for a quick check")
    options = parser.parse_args()
    begin()
    python = peer_python("tensorflowasr", options.peers)
    for part in options.parts:  # in new processes, so that each has its own peak memory
        print(f"{part.capitalize()}: {options.clips} clips of {options.seconds:g} s, {options.blocks} blocks")
        compare(METHODS[part], (options.clips, options.seconds, options.blocks), python, options.repeats)


if __name__ == "__main__":
    main()
