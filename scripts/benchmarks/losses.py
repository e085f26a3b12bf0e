"""Times each loss with its gradient: CTC beside TensorFlow's, and the pruned transducer loss beside the exact one.

    python scripts/benchmarks/losses.py [--repeats N]

Inputs are random, as at the start of training. Rivals take turns, so a busy machine slows both alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import tensorflow as tf

from tfasr.losses import CTC, prune_lattice, transducer_loss

FRAMES, LABELS, JOINT_WIDTH, BAND = 200, 50, 320, 5


def targets(batch: int, vocab: int) -> list[tf.Tensor]:
    return [tf.fill([batch], FRAMES), tf.random.uniform([batch, LABELS], 1, vocab, tf.int32), tf.fill([batch], LABELS)]


def compare(losses: dict[str, Callable], floats: list[tf.Tensor], ints: list[tf.Tensor], repeats: int) -> None:
    def with_gradient(loss_of: Callable) -> Callable:
        @tf.function
        def step(floats: list[tf.Tensor], ints: list[tf.Tensor]) -> tuple:
            with tf.GradientTape() as tape:
                tape.watch(floats)
                loss = tf.reduce_mean(loss_of(floats, *ints))
            return loss, tape.gradient(loss, floats)

        return step

    steps = {name: with_gradient(loss_of) for name, loss_of in losses.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    values = {}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            values[name] = float(step(floats, ints)[0])
            seconds[name].append(time.perf_counter() - start)
    medians = [statistics.median(times[1:]) for times in seconds.values()]
    for (name, times), median in zip(seconds.items(), medians, strict=True):
        print(
            f"  {name:15}{1000 * median:9.1f} ms  {medians[0] / median:4.1f}x"
            f"  first call {times[0]:4.1f} s  loss {values[name]:.2f}"
        )


def tensorflow_ctc(
    floats: list[tf.Tensor], length: tf.Tensor, labels: tf.Tensor, labels_length: tf.Tensor
) -> tf.Tensor:
    return tf.nn.ctc_loss(tf.sparse.from_dense(labels), floats[0], None, length, logits_time_major=False, blank_index=0)


def tfasr_ctc(floats: list[tf.Tensor], length: tf.Tensor, labels: tf.Tensor, labels_length: tf.Tensor) -> tf.Tensor:
    return CTC()({"labels": labels, "labels_length": labels_length}, {"logits": floats[0], "logits_length": length})


def exact(floats: list[tf.Tensor], *ints: tf.Tensor) -> tf.Tensor:
    return transducer_loss(*floats[:4], *ints)


def pruned(floats: list[tf.Tensor], *ints: tf.Tensor) -> tf.Tensor:
    frames, predictions, *_, acoustic, linguistic = floats
    simple_loss, nodes = prune_lattice(frames @ acoustic, predictions @ linguistic, *ints, band=BAND)
    return transducer_loss(*floats[:4], *ints, nodes=nodes) + 0.5 * simple_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, help="of the transducer losses; CTC takes ten times as many")
    repeats = parser.parse_args().repeats
    tf.random.set_seed(0)

    print(f"CTC, B=16, T={FRAMES}, U={LABELS}, V=256")
    logits = tf.random.normal([16, FRAMES, 256])
    compare({"tf.nn.ctc_loss": tensorflow_ctc, "tfasr": tfasr_ctc}, [logits], targets(16, 256), 10 * repeats)

    print(f"Joint network and transducer loss, B=8, T={FRAMES}, U={LABELS}, V=1000, J={JOINT_WIDTH}")
    floats = [tf.random.normal([8, size, JOINT_WIDTH]) for size in (FRAMES, LABELS + 1)]
    kernel, acoustic, linguistic = tf.random.normal([3, JOINT_WIDTH, 1000], stddev=JOINT_WIDTH**-0.5)
    floats += [kernel, tf.zeros([1000]), acoustic, linguistic]
    compare({"exact": exact, f"pruned, band {BAND}": pruned}, floats, targets(8, 1000), repeats)


if __name__ == "__main__":
    main()
