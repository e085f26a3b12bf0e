"""The fixtures, with transformers' own logits, come from scripts/fixtures/make_wav2vec2.py."""

import contextlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import tfasr
from tfasr import storage
from tfasr.errors import ModelError, TfasrError
from tfasr.loading.pretrained import is_pretrained, load_pretrained
from tfasr.pretrained import hub

FIXTURES = Path(__file__).parent / "wav2vec2"
REAL = "facebook/wav2vec2-base-960h"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "base", tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model, layout="base"):
    """Ours for the fixture's audio, padded with noise, and transformers' for it alone."""
    reference = np.load(FIXTURES / layout / "reference.npz")
    audio = np.concatenate([reference["audio"], np.random.default_rng(0).normal(size=999)])
    outputs = model({"audio": tf.constant([audio], tf.float32), "audio_length": tf.constant([len(audio) - 999])})
    return outputs["logits"].numpy()[0, : outputs["logits_length"][0]], reference["logits"]


def test_base_layout_gives_the_logits_of_transformers():
    model = tfasr.load(FIXTURES / "base")
    np.testing.assert_allclose(*logits(model), atol=1e-4)
    assert model.tokenizer.encode("ab c?") == [5, 6, 4, 7, 3]
    assert model.tokenizer.decode([1, 5, 4, 8, 2]) == "A '"


def test_large_layout_gives_them_with_the_blank_moved_first():
    model = load_pretrained(FIXTURES / "large")
    ours, theirs = logits(model, "large")
    np.testing.assert_allclose(ours, theirs[:, [5, 0, 1, 2, 3, 4, 6, 7]], atol=1e-4)
    assert model.tokenizer.encode("AÉ b?") == [1, 3, 4, 2, 5]


def test_bfloat16_shards_with_old_names_and_no_unknown_token_at_a_url(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for shard in range(2):
        part = {
            key.replace("parametrizations.weight.original0", "weight_g").replace(
                "parametrizations.weight.original1", "weight_v"
            ): tensors[key].astype(ml_dtypes.bfloat16)
            for key in list(tensors)[shard::2]
        }
        safetensors.numpy.save_file(part, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    edit(folder / "tokenizer_config.json", unk_token=None, do_lower_case=True)
    for file in folder.iterdir():
        storage.write_bytes(f"memory://pretrained/{file.name}", file.read_bytes())
    model = tfasr.load("memory://pretrained")
    ours, theirs = logits(model)
    np.testing.assert_allclose(ours[:, :-1], theirs, atol=0.1)
    assert model.tokenizer.encode("A?") == [5, 9]
    assert ours[:, 9].max() < -50


def test_a_checkpoint_without_a_head_needs_a_tokenizer(folder):
    (folder / "vocab.json").unlink()
    with pytest.raises(ModelError, match="give the recipe a `tokenizer` section"):
        load_pretrained(folder)
    model = load_pretrained(folder, tokenizer=tfasr.CharacterTokenizer.train(["xy"]))
    stored = safetensors.numpy.load_file(folder / "model.safetensors")["wav2vec2.masked_spec_embed"]
    np.testing.assert_array_equal(model.encoder.time_mask.vector.numpy(), stored)
    assert model.heads["ctc"].projection.units == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "is a 'bert' model. Only .*'wav2vec2'"),
        ({"add_adapter": True}, "add_adapter=True"),
        ({"hidden_size": "wide"}, "config.json of .*'width'"),
        ({"num_hidden_layers": 3}, r"lack 'encoder\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for 'encoder\.layers\.1\."),
        ({"vocab_size": 12}, r"'lm_head.weight' .* is \[9, 16\], but its config.json calls for \[12, 16\]"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(TfasrError, match=message):
        tfasr.load(folder)


def test_damaged_and_pickled_files_are_explained(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:20_000])
    with pytest.raises(ModelError, match="damaged or cut short"):
        load_pretrained(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pickle.*save_pretrained"):
        load_pretrained(folder)
    edit(folder / "vocab.json", eng={"a": 1})
    with pytest.raises(ModelError, match="each token one id"):
        load_pretrained(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ModelError, match=r"config\.json is not valid JSON"):
        load_pretrained(folder)


def test_paths_are_not_taken_for_hub_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert is_pretrained(REAL)
    for path in ("runs", "runs/typo", "gone/best.keras", "./gone", "a/b/c", "/gone/model", "model", Path("a/b")):
        assert not is_pretrained(path), path


def test_without_a_network_the_error_names_both_readings():
    with pytest.raises(ModelError, match=r"no file or folder 'rnus/exp1', and .* Hub .* the network"):
        tfasr.load("rnus/exp1")


def test_a_name_that_the_hub_lacks(monkeypatch):
    class NoSuchModel(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchModel) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        download = huggingface_hub.snapshot_download
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub,
            "snapshot_download",
            lambda *args, **kw: download(*args, endpoint=endpoint, token=False, **kw),
        )
        with pytest.raises(ModelError, match="Hub has no open model of that name"):
            load_pretrained("nobody/nothing")
        server.shutdown()


def test_the_real_model_transcribes_a_clip(test_data):
    if not isinstance(huggingface_hub.try_to_load_from_cache(REAL, "model.safetensors"), str):
        pytest.skip(f"{REAL} is not in the Hugging Face cache")
    transcript = tfasr.Recognizer(REAL).transcribe(test_data / "speech/ljspeech/wavs/LJ001-0002.wav")
    assert transcript.text == "IN BEING COMPARATIVELY MODERN"
    assert 0 <= transcript.words[0].start < 0.2 < 1.6 < transcript.words[-1].end <= transcript.duration


def test_a_vocabulary_with_a_byte_order_mark(folder):
    (folder / "vocab.json").write_text((folder / "vocab.json").read_text(), "utf-8-sig")
    assert tfasr.load(folder).tokenizer.encode("ab c?") == [5, 6, 4, 7, 3]


@pytest.mark.parametrize(
    ("order", "pad_token_id", "blank"),
    [(("<s>", "<pad>"), 0, 0), (("<s>", "<pad>"), 1, 1), (("<pad>", "<s>"), 1, 0)],
    ids=["fairseq", "fairseq's order, fine-tuned by transformers", "fairseq, with the two names swapped"],
)
def test_the_blank_is_the_one_that_was_trained(folder, order, pad_token_id, blank):
    edit(folder / "vocab.json", **{token: index for index, token in enumerate(order)})
    edit(folder / "config.json", pad_token_id=pad_token_id)
    model = tfasr.load(folder)
    ours, theirs = logits(model)
    np.testing.assert_allclose(ours[:, 0], theirs[:, blank], atol=1e-4)
    assert model.tokenizer.decode([0, 1, 5]) == "A"


@pytest.mark.parametrize("file", ["added_tokens.json", "tokenizer_config.json"])
def test_added_characters_are_spelled(folder, file):
    vocabulary = json.loads((folder / "vocab.json").read_text())
    del vocabulary["'"]
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    if file == "added_tokens.json":
        (folder / file).write_text(json.dumps({"Ñ": 8}))
    else:
        edit(folder / file, added_tokens_decoder={"8": {"content": "Ñ", "special": False}})
    tokenizer = tfasr.load(folder).tokenizer
    assert tokenizer.encode("añ") == [5, 8] and tokenizer.decode([5, 8]) == "AÑ"


@pytest.mark.parametrize("listed", [False, True], ids=["cached by transformers", "with the repository's file list"])
def test_the_hub_is_asked_only_for_a_model_that_is_not_wholly_cached(tmp_path, monkeypatch, listed):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    shards = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
    files = ["config.json", "processor_config.json", "vocab.json", *shards]
    for file in files:
        (snapshot / file).touch()
    storage.write_bytes(repository / "refs/main", commit.encode())
    if listed:
        tree = {"format_version": 1, "files": {file: {"size": 0, "blob_id": commit} for file in files}}
        storage.write_bytes(repository / f"trees/{commit}.json", json.dumps(tree).encode())
    asked = []

    def unreachable(*args, **options):
        asked.append(args)
        raise huggingface_hub.errors.OfflineModeIsEnabled

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", unreachable)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", unreachable)
    if listed:
        assert len(huggingface_hub.get_cached_repo_tree("someone/model")) == len(files)
    assert hub.fetch("someone/model", ["*.json", "*.safetensors"]) == str(snapshot) and not asked
    (snapshot / shards[1]).unlink()
    with contextlib.suppress(ModelError):
        hub.fetch("someone/model", ["*.safetensors"])
    assert asked
