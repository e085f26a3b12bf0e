"""Writes tiny random wav2vec 2.0 checkpoints with the logits that transformers gives, so that tests need no PyTorch.

Run it from the repository's root, in an environment with torch and transformers.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path("tests/loading/wav2vec2")
SHAPE = {
    "conv_dim": [8] * 7,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_conv_pos_embedding_groups": 4,
}
LARGE = {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True, "num_conv_pos_embeddings": 15}


def write(name: str, tokens: list[str], pad: str, unknown: str, layout: dict[str, object]) -> None:
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), pad_token=pad, unk_token=unknown)
    features = transformers.Wav2Vec2FeatureExtractor()
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **SHAPE, **layout
    )
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    audio = np.random.default_rng(0).normal(0.02, 0.1, 12_345).astype(np.float16)
    with torch.no_grad():
        for weight in model.parameters():  # norms and biases too, so that a swap of any two would show
            weight += 0.2 * torch.randn_like(weight)
        inputs = features(audio.astype(np.float32), sampling_rate=16000, return_tensors="pt").input_values
        model.lm_head.bias -= model(inputs).logits[0].mean(0)  # or else one token would win every frame
        logits = model(inputs).logits
    for part in (model, tokenizer, features):
        part.save_pretrained(folder)
    np.savez(folder / "reference.npz", audio=audio, logits=logits[0].numpy())


if __name__ == "__main__":
    write("base", ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C", "'"], "<pad>", "<unk>", {})
    # As fine-tuned XLS-R models have it: the blank last, and two more tokens outside vocab.json.
    write("large", ["a", "b", "é", "|", "[UNK]", "[PAD]"], "[PAD]", "[UNK]", LARGE)
