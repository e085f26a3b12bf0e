"""The tiny checkpoints, with transformers' outputs beside them, come from scripts/fixtures/make_parakeet.py."""

import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tfasr import storage
from tfasr.errors import TfasrError
from tfasr.pretrained import hub

FIXTURES = Path(__file__).parent / "parakeet"
CLIPS = [np.load(FIXTURES / "clips.npz")[f"audio_{index}"].astype(np.float32) for index in range(3)]
KINDS = ["ctc", "tdt", "rnnt"]


@functools.cache
def loaded(kind):
    return tfasr.load(FIXTURES / kind)


def padded_with_noise(clips):
    audio = np.random.default_rng(0).normal(size=(len(clips), max(map(len, clips)) + 777)).astype(np.float32)
    for row, clip in zip(audio, clips, strict=True):
        row[: len(clip)] = clip
    return {"audio": audio, "audio_length": np.array([len(clip) for clip in clips], np.int32)}


def edited(tmp_path, kind, file, **changes):
    folder = shutil.copytree(FIXTURES / kind, tmp_path / "model")
    values = json.loads((folder / file).read_text())
    for key, value in changes.items():
        values[key] = values[key] | value if isinstance(value, dict) else value
    (folder / file).write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_gives_the_frames_tokens_and_text_that_transformers_gives_each_clip(kind):
    model, reference, inputs = loaded(kind), np.load(FIXTURES / kind / "reference.npz"), padded_with_noise(CLIPS)
    encoded, lengths = model.encoder(*map(tf.constant, inputs.values()))
    for index, decoded in enumerate(model.decode(inputs)):
        np.testing.assert_allclose(encoded[index, : lengths[index]], reference[f"encoded_{index}"], atol=2e-4)
        tokens = reference[f"tokens_{index}"]
        assert list(decoded.tokens) == list(tokens + 1)
        text = str(reference[f"text_{index}"]).replace("<|nospeech|>", "")
        assert decoded.text.replace("⁇", "").split() == text.split()


def test_the_ctc_head_gives_transformers_logits_with_the_blank_first():
    reference = np.load(FIXTURES / "ctc/reference.npz")
    logits = loaded("ctc").heads["ctc"].projection(reference["encoded_0"])
    np.testing.assert_allclose(logits, np.roll(reference["logits_0"], 1, -1), atol=1e-4)


@pytest.mark.parametrize("kind", ["tdt", "rnnt"])
def test_the_transducer_gives_transformers_logits_with_the_blank_first(kind):
    reference, head = np.load(FIXTURES / kind / "reference.npz"), loaded(kind).heads["transducer"]
    predictions = head.prediction(tf.constant([[0, 6, 8]]))
    hidden = tf.nn.relu(head.projection(reference["encoded_0"])[:, None] + predictions).numpy()
    tokens, durations = np.split(reference["logits_0"], [20 + 1], -1)
    np.testing.assert_allclose(hidden @ head.joint.kernel + head.joint.bias, np.roll(tokens, 1, -1), atol=1e-4)
    if kind == "tdt":
        np.testing.assert_allclose(hidden @ head.duration.kernel + head.duration.bias, durations, atol=1e-4)


def test_a_saved_model_keeps_its_front_end_tokenizer_and_weights(tmp_path):
    model = loaded("tdt")
    model.save(tmp_path / "model.keras")
    again = tfasr.load(tmp_path / "model.keras")
    assert again.settings == model.settings and again.tokenizer == model.tokenizer and again.decoding == model.decoding
    for weight, other in zip(model.weights, again.weights, strict=True):
        np.testing.assert_array_equal(weight.numpy(), other.numpy())


def test_another_tokenizer_gets_a_new_head_and_training_keeps_the_imported_statistics():
    model = tfasr.load_pretrained(FIXTURES / "ctc", tokenizer=tfasr.CharacterTokenizer.train(["xy"]))
    kernel, norm = model.heads["ctc"].projection.kernel.numpy(), model.encoder.blocks[0].convolution.norm
    assert kernel.shape == (16, 5) and 0.1 < kernel.std() < 1
    before = norm.moving_mean.numpy()
    np.testing.assert_array_equal(before, loaded("ctc").encoder.blocks[0].convolution.norm.moving_mean.numpy())
    norm(tf.fill([1, 4, 16], 10.0), tf.constant([4]), training=True)
    np.testing.assert_array_equal(norm.moving_mean.numpy(), before)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"encoder_config": {"hidden_act": "gelu"}}, "hidden_act='gelu'"),
        ("config.json", {"encoder_config": {"hidden_size": "wide"}}, "model: 'hidden_size'"),
        ("config.json", {"encoder_config": {"intermediate_size": 33}}, "unsupported model.*feed_forward_ratio"),
        ("config.json", {"encoder_config": {"num_hidden_layers": 1}}, r"no place for 'encoder\.layers\.1\."),
        ("config.json", {"encoder_config": {"attention_bias": True}}, r"lack '.*linear1\.bias'"),
        ("config.json", {"encoder_config": "none"}, "'encoder_config' of .* should hold keys"),
        ("config.json", {"blank_token_id": 99}, "tokenizer.json of .* 99 must be the blank's"),
        ("config.json", {"durations": [0, 1]}, r"'joint.head.weight' .* is \[26, 12\]"),
        ("processor_config.json", {"feature_extractor": {"n_fft": 1024}}, "n_fft=1024"),
        ("tokenizer.json", {"model": None}, "tokenizer.json of .* not a valid"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_explained(tmp_path, file, changes, message):
    with pytest.raises(TfasrError, match=message):
        tfasr.load(edited(tmp_path, "tdt", file, **changes))


def test_the_tokenizer_spells_text_and_never_takes_it_for_a_control_token():
    tokenizer = loaded("tdt").tokenizer
    ids = tokenizer.encode("The cat, кот.")
    assert tokenizer.decode(ids) == tokenizer.detokenize(tf.constant([ids]))[0].numpy().decode() == "The cat, кот."
    assert tokenizer.decode(tokenizer.encode("a ü a")) == "a ⁇ a" and tokenizer.encode("") == []
    assert not {0, 2, 3} & set(tokenizer.encode("<blank> <|nospeech|> <pad>"))
    assert tokenizer.decode([0, 2, 3]) == ""
    lower_case = loaded("ctc").tokenizer
    assert lower_case.decode(lower_case.encode("The CAT")) == "the cat"


def test_spaces_beside_added_digits_survive_and_bytes_spell_what_the_pieces_cannot():
    definition = json.loads((FIXTURES / "ctc/tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {token: index for index, token in enumerate(["<pad>", "1", "<0xC3>", "<0xBC>"], len(vocabulary))}
    definition["added_tokens"].append({**definition["added_tokens"][0], "id": vocabulary["1"], "content": "1"})
    definition["added_tokens"][-1]["special"] = False
    tokenizer = tfasr.tokenizers.HuggingFaceTokenizer(definition, blank_id=vocabulary["<pad>"])
    assert tokenizer.decode(tokenizer.encode("the 1st hüt")) == "the 1st hüt"


def test_a_hub_name_takes_a_branch_tag_or_commit(tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--someone--model", {"ctc": "a" * 40, "rnnt": "b" * 40}
    for (kind, commit), ref in zip(commits.items(), ("main", "refs/pr/7"), strict=True):
        shutil.copytree(FIXTURES / kind, repository / "snapshots" / commit)
        storage.write_bytes(repository / "refs" / ref, commit.encode())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert list(tfasr.load("someone/model@refs/pr/7").heads) == ["transducer"]
    for name, kind in {"someone/model": "ctc", f"someone/model@{'b' * 40}": "rnnt"}.items():
        assert Path(hub.fetch(name, ["*"])).name == commits[kind]
    assert not any(map(hub.is_hub_name, ["someone/model@", "someone/model@../x", "someone/model@v1/best.keras"]))


def test_a_revision_that_the_hub_lacks_is_named(tmp_path, monkeypatch):
    class NoSuchRevision(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound" if "/v9" in self.path else "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchRevision) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False, "cache_dir": tmp_path}
        download = functools.partial(huggingface_hub.snapshot_download, **options)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        with pytest.raises(TfasrError, match="someone/model has no revision 'v9'"):
            tfasr.load("someone/model@v9")
        server.shutdown()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.5)])
def test_wide_blocks_share_one_traced_function_and_keep_their_own_weights(monkeypatch, precision, tolerance):
    monkeypatch.setattr("tfasr.encoders.conformer._WIDE", 16)
    monkeypatch.setattr("tfasr.layers.tracing.LEAST_SHARED", 2)
    encoder, reference = (
        tfasr.load(FIXTURES / "ctc", precision=precision).encoder,
        np.load(FIXTURES / "ctc/reference.npz"),
    )
    inputs = list(map(tf.constant, padded_with_noise(CLIPS).values()))
    encode = tf.function(encoder, autograph=False).get_concrete_function(*inputs)
    calls = [op.get_attr("f").name for op in encode.graph.get_operations() if op.type.endswith("PartitionedCall")]
    assert len(calls) == 2 and len(set(calls)) == 1
    encoded, lengths = encode(*inputs)
    assert encoded.dtype == precision
    np.testing.assert_allclose(tf.cast(encoded[1, : lengths[1]], tf.float32), reference["encoded_1"], atol=tolerance)
