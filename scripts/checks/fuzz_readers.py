"""Feeds mutated files to tfasr's own readers, under caps on memory and time.

    python scripts/checks/fuzz_readers.py tables --seconds 120

A reader must return or raise a `TfasrError`. Anything else is a finding: its input is saved, and the exit status is 1.
The same seed gives the same cases in the same order. Needs a Unix system, for the caps.
"""

import argparse
import gzip
import itertools
import json
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tfasr.errors import TfasrError

Case = dict[str, bytes]  # files by name; the reader is given the first

_RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "a.wav"}], "duration": 9.0}
_SUPERVISION = {"id": "s", "recording_id": "r", "start": 0.5, "duration": 2, "channel": 1, "text": "go", "custom": {}}
_CUT = {"id": "c", "start": 1, "duration": 5, "channel": 0, "supervisions": [_SUPERVISION], "recording": _RECORDING}
_TABLES = [
    {"a.csv": 'id,audio_filepath,duration,text\n1,a.wav,1.5,"well, ""yes""\nno"\n2,b.wav,2,NA\n'},
    {"a.csv": "My list\n\nID;Wav;Duration (s);Start;Stop;Wrd\nu1;c\\a.wav;1,5;0;24000;да\n"},
    {"a.tsv": 'a.wav\t1.5\t"Yes," he said\nb.wav\t2.0\tno\n'},
    {"metadata.csv": "LJ1|Dr. No|Doctor No\nLJ2|1|one\n"},
    {"a.jsonl": '{"audio_filepath": "a.wav", "text": "a", "offset": 1, "duration": 2.5, "x": [{}]}\n' * 2},
    {
        "a.json": json.dumps(
            {"u": {"wav": {"file": "a.wav", "start": 0, "stop": 8000}, "length": 1, "wrd": "a"}}, indent=1
        )
    },
    {"cuts.json": json.dumps([_CUT])},
    {"supervisions.jsonl": json.dumps(_SUPERVISION), "recordings.jsonl": json.dumps(_RECORDING)},
    {"a.fileids": "set/x/a\nset/y/b\n", "a.transcription": "<s> YES </s> (a)\nNO (b)\n"},
    {"1-2.trans.txt": "1-2-0 YES\n1-2-1 NO\n"},
]
_WAV_SCP = """a a.wav
b flac -c -d -s 'my b.flac' |
c sph2pipe -f wav -p -c 2 c.sph | sox -t wav - -r 16000 -t wav - |
d ffmpeg -i d.mp3 -ar 16000 -ac 1 -f wav - |
e sox e.wav -t wav - remix 1 rate 16k |
"""
_KALDI = {"wav.scp": _WAV_SCP, "text": "a x y\nb\nc z\nd é\ne 1\n", "utt2spk": "a s\nb s\n", "spk2gender": "s f\n"}
_ARPA = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-0.7\t</s>
-1.5\t<unk>
-0.6\ta\t-0.3
-0.9\tb\t-0.2

\\2-grams:
-0.2\t<s> a\t-0.1
-0.4\ta b
-0.3\tb </s>

\\3-grams:
-0.1\t<s> a b

\\end\\
"""
_WORDS = [
    *"\"'\\,;|\t\n\r {}[]:#&*!-=.%~\0\ufeff\u2028²٣",
    *('""', "null", "true", "NaN", "-1", "0", "1e999", "-inf", "1" * 5000, "99999999999", "[]", "{}", "\\ud800", "../"),
    *(
        "text",
        "audio_filepath",
        "a.wav",
        "ngram 9=9",
        "\\9-grams:",
        "<s>",
        "&a ",
        "*a",
        "<<: ",
        "!!binary ",
        "? ",
        "---\n",
    ),
    *("2024-13-45", "0x", "!!int ", "!!set ", "!!timestamp ", "${a}"),
]


def read_corpus(path: Path) -> None:
    from tfasr.corpora import Manifest

    manifest = Manifest.read(path)
    manifest.write(path.parent / "out.jsonl")
    if Manifest.read(path.parent / "out.jsonl").texts != manifest.texts:
        raise AssertionError("the text changed when written and read again")


def read_arpa(path: Path) -> None:
    from tfasr.language_models import load_lm

    load_lm(path)


def read_config(path: Path) -> None:
    from tfasr.config.recipe import read_recipe

    read_recipe(path)


def seeds(kind: str) -> list[Case]:
    recipes = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    texts = {
        "tables": _TABLES,
        "kaldi": [
            _KALDI | {"utt2dur": "a 1.5\n"},
            _KALDI | {"segments": "a a 0 1.5\nb a 2 -1\nc c 0 1\nd d 0 1\ne e 1 2\n"},
        ],
        "arpa": [{"lm.arpa": _ARPA}],
        "configs": [{"recipe.yaml": path.read_text(encoding="utf-8")} for path in recipes],
    }
    return [{name: text.encode() for name, text in files.items()} for files in texts[kind]]


READERS = {"tables": read_corpus, "kaldi": read_corpus, "arpa": read_arpa, "configs": read_config}


def mutate(data: bytes, rng: random.Random) -> bytes:
    """One change: to a word, a line, a run of bytes, or the whole file's form."""
    pieces = re.split(rng.choice([rb'("[^"]*"|[\w.]+)', rb"([\w.]+)", rb"(?m)^(.*\n)"]), data[:100_000]) or [b""]
    at, word = rng.randrange(len(pieces)) | (len(pieces) > 1), rng.choice(_WORDS).encode()
    at, start, draw = min(at, len(pieces) - 1), rng.randint(0, len(data)), rng.random()
    if draw < 0.55:
        pieces[at] = rng.choice([word, word, b"", rng.choice(pieces), pieces[at] * 2])
        return b"".join(pieces)
    if draw < 0.8:
        return data[:start] + word + data[start + rng.choice([0, 0, 1, 8]) :]
    if draw < 0.85:  # long runs find quadratic time and deep recursion
        run = rng.choice([word, data[start : start + rng.randint(1, 40)]]) or word
        return data[:start] + run * (rng.choice([300, 5000, 100_000]) // len(run)) + data[start:]
    if draw < 0.95:
        return rng.choice([data[:start], data[:start] + rng.randbytes(1) + data[start + 1 :]])
    return rng.choice([gzip.compress(data, mtime=0), data.decode(errors="replace").encode("utf-16")])


class TooSlow(BaseException):
    """Not an Exception, so that no reader can catch it."""


def _time_is_up(*_: object) -> None:
    raise TooSlow


def attempt(read: Callable[[Path], None], case: Case, seconds: float) -> str:
    """The outcome: "read", "refused", or a fault and the last of tfasr's lines that led to it."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in case.items():
            Path(folder, name).write_bytes(data)
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so a busy machine is not a hang
            read(Path(folder, next(iter(case))))
            return "read"
        except TfasrError:
            return "refused"
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = ([frame for frame in frames if "tfasr" in Path(frame.filename).parts] or frames)[-1]
            return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=READERS, help="tables covers JSON manifests, Lhotse and Sphinx too")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case-seconds", type=float, default=5, help="the cap on one case's processor time")
    parser.add_argument("--memory-mb", type=int, default=2048, help="the cap on the address space")
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir(), "tfasr-findings"))
    arguments = parser.parse_args()

    logging.disable(logging.WARNING)
    signal.signal(signal.SIGPROF, _time_is_up)
    read, originals = READERS[arguments.kind], seeds(arguments.kind)
    if (outcomes := {attempt(read, case, 60) for case in originals}) != {"read"}:
        sys.exit(f"The unchanged files must read, but gave {outcomes or 'nothing'}.")
    resource.setrlimit(resource.RLIMIT_AS, (arguments.memory_mb << 20,) * 2)

    counts, deadline = Counter[str](), time.monotonic() + arguments.seconds
    for number in itertools.islice(itertools.count(), arguments.cases):
        if time.monotonic() > deadline:
            break
        rng = random.Random(f"{arguments.seed} {number}")
        case = dict(rng.choice(originals))
        for name in rng.choices(list(case), k=rng.choice([1, 1, 2, 3, 6])):
            case[name] = mutate(case[name], rng)
        outcome = attempt(read, case, arguments.case_seconds)
        if outcome not in ("read", "refused", *counts):
            folder = arguments.findings / f"{arguments.kind}-{arguments.seed}-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            for name, data in case.items():
                (folder / name).write_bytes(data)
            print(f"{outcome}: {folder}", flush=True)
        counts[outcome] += 1
    print(f"{arguments.kind}: {counts.total()} cases, {dict(counts)}")
    return int(bool(counts.keys() - {"read", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
