"""Exported = live, in every format."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfasr
from tfasr.inference.runner import pad
from tfasr.loading import load_any

pytestmark = pytest.mark.slow

STREAMING = [("transducer", "savedmodel"), *itertools.product(("ctc", "transducer"), ("litert", "onnx"))]
FULL_CONTEXT = list(itertools.product(("efficient", "wav2vec2"), ("litert", "onnx")))


@pytest.fixture(scope="module")
def loaded(exported):
    return functools.cache(lambda kind, format: load_any(exported(kind, format)))


def timed(transcript):
    return transcript.text, [(word.text, word.start, word.end) for word in transcript.words]


@pytest.mark.parametrize(("kind", "format"), STREAMING + FULL_CONTEXT)
def test_any_batch_and_length_gives_the_live_result(live, loaded, babble, kind, format):
    for lengths in ([9001, 0, 1, 150, 399, 5120], [0], [1], [700], [24000], [3000, 3000]):
        inputs = pad([babble(length, seed) for seed, length in enumerate(lengths)])
        results = loaded(kind, format).decode(inputs)
        for ours, theirs in zip(results, live(kind).decode(inputs), strict=True):
            assert (ours.text, ours.times, ours.end_times) == (theirs.text, theirs.times, theirs.end_times)
            np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)
    assert all(decoded.text for decoded in results)


@pytest.mark.parametrize(("kind", "format"), STREAMING)
def test_streams_in_threads_give_the_live_whole_text(live, loaded, babble, kind, format):
    asr, clips = tfasr.Recognizer(loaded(kind, format)), [babble(size, size) for size in (1280 * 7 + 1, 1280 * 5, 7000)]

    def streamed(clip):
        stream = asr.stream(sample_rate=8000)
        assert not stream.buffers
        for piece in np.array_split(clip, 11):
            stream.feed(piece)
        return timed(stream.finish())

    wholes = tfasr.Recognizer(live(kind)).transcribe(clips, sample_rate=8000)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(streamed, clips)) == list(map(timed, wholes))


@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_the_stream_signature_takes_a_batch(loaded, babble, format):
    model, audio = loaded("transducer", format), np.stack([babble(1280 * 4, seed) for seed in range(2)])
    state = {name: np.zeros([2, *spec["shape"]], spec["dtype"]) for name, spec in model._stream["state"].items()}
    tokens = []
    for chunk in np.split(audio, 4, axis=1):
        outputs = model._run("stream", {"audio": chunk, "audio_length": np.int32([1280, 1280]), **state})
        state = {name: outputs[f"next_{name}"] for name in state}
        tokens.append(outputs["tokens"])
    assert [tuple(row[row > 0]) for row in np.hstack(tokens)] == [each.tokens for each in model.decode(pad(audio))]


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_byte_fallback_text_survives(live, loaded, babble, format):
    tokenizer, model, inputs = live("efficient").tokenizer, loaded("efficient", format), pad([babble(24000)])
    assert model.tokenizer.decode(tokenizer.encode("ab 你好 नमस्ते")) == "ab 你好 नमस्ते"
    (decoded,) = model.decode(inputs)
    assert any(tokenizer.piece_bytes[token] >= b"\x80" for token in decoded.tokens)
    assert decoded.text == live("efficient").decode(inputs)[0].text


def test_the_export_of_a_full_context_model_buffers(loaded, babble):
    asr = tfasr.Recognizer(loaded("efficient", "onnx"))
    stream = asr.stream(sample_rate=8000)
    assert stream.buffers and not stream.feed(babble(4000)).text
    assert stream.finish() == asr.transcribe(babble(4000), sample_rate=8000)


@pytest.mark.parametrize("kind", ["ctc", "transducer", "efficient", "wav2vec2"])
def test_only_standard_ops(exported, kind):
    import onnx
    from ai_edge_litert.schema_py_generated import ModelT

    onnx.checker.check_model(exported(kind, "onnx"), full_check=True)
    assert {each.domain for each in onnx.load(exported(kind, "onnx")).opset_import} <= {"", "ai.onnx.ml"}
    assert not any(
        op.customCode for op in ModelT.InitFromPackedBuf(exported(kind, "litert").read_bytes()).operatorCodes
    )


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_both_signatures_share_their_weights(live, exported, format):
    content = exported("transducer", format).read_bytes()
    kernel = live("transducer").encoder.blocks[0].first_feed_forward.expand.kernel.numpy()
    assert content.count(kernel.tobytes()) + content.count(kernel.T.tobytes()) == 1
