"""Extends wav2vec 2.0 to a new alphabet: it must keep its English text, and then learn.

    python scripts/checks/extending.py ENGLISH_CORPUS OTHER_CORPUS

The other corpus is split by speaker, and the model trains on one part for 30 steps.
"""

import json
import sys
import tempfile
from pathlib import Path

import tfasr
from tfasr.config.recipe import read_recipe
from tfasr.corpora.splitting import split_corpus
from tfasr.training.assembly import build_model

english, other = map(tfasr.Manifest.read, sys.argv[1:])
with tempfile.TemporaryDirectory() as folder:
    sets = split_corpus(other, dev=0.2, test=0.01)
    for name, rows in sets.items():
        rows.write(f"{folder}/{name}.jsonl")
    paths = [f"run_dir={folder}/run", f"data.train={folder}/train.jsonl", f"data.validation={folder}/dev.jsonl"]
    changes = ["tokenizer={extend: true, normalization: [upper, punctuation]}", "training.monitor=val_loss"]
    recipe = read_recipe("an4_wav2vec2", [*paths, *changes, "training.steps_per_epoch=30", "model.lora.rank=8"])
    before, after = (
        [transcript.text for transcript in tfasr.Recognizer(model).transcribe(english)]
        for model in (recipe.model.init_from, build_model(recipe))
    )
    tfasr.training.train(recipe)
    first, *_, last = map(json.loads, Path(folder, "run/history.jsonl").read_text().splitlines())
print(f"Extended, it gives the same text on {sum(map(str.__eq__, before, after))} of {len(english)} English clips.")
print(f"Its loss on {len(sets['dev'])} unseen clips went from {first['val_loss']:.0f} to {last['val_loss']:.0f}.")
sys.exit(before != after or last["val_loss"] >= first["val_loss"])
