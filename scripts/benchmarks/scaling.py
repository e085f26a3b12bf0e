"""How the time and memory of `conformer_ctc_small` grow with ten times the clip's length and ten times the batch.

    python scripts/benchmarks/scaling.py [--parts recognition training] [--clips N] [--seconds X]

Each size has its own process. Memory is its peak, and the part of that above the built model, which is what is
compared. Training's peak follows recognition's in the same process. `reading.py` covers the size of the corpus.
"""

import contextlib

from conformer import METHODS, Tfasr
from harness import Side, begin, make_parser, take_turns

PARTS = ["recognition", "training"]  # in this order, since peak memory never falls


def main() -> None:
    parser = make_parser(__doc__, peers=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clips", type=int, default=2, help="in the smallest batch")
    parser.add_argument("--seconds", type=float, default=4.0, help="of its clips")
    parser.add_argument("--blocks", type=int, default=16, help="fewer for a quick check")
    options = parser.parse_args()
    begin()
    sizes = [(options.clips * more, options.seconds * longer) for more, longer in [(1, 1), (1, 10), (10, 1)]]
    with contextlib.ExitStack() as stack:
        sides = {
            f"{clips} clips of {seconds:g} s": stack.enter_context(Side(Tfasr, clips, seconds, options.blocks))
            for clips, seconds in sizes
        }
        built, smallest = take_turns(sides, "build", 1), next(iter(sides))
        for part in (part for part in PARTS if part in options.parts):
            print(part.capitalize())
            take_turns(sides, METHODS[part], 1)
            replies = take_turns(sides, METHODS[part], options.repeats)
            added = {name: max(reply.peak_memory - built[name].peak_memory, 1) for name, reply in replies.items()}
            for name, reply in replies.items():
                print(
                    f"  {name:20}{1000 * reply.seconds:9,.0f} ms ({reply.seconds / replies[smallest].seconds:4.1f}x)"
                    f"   peak {reply.peak_memory / 1e6:6,.0f} MB"
                    f"   above the model {added[name] / 1e6:6,.0f} MB ({added[name] / added[smallest]:4.1f}x)"
                )


if __name__ == "__main__":
    main()
