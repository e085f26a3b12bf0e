"""What large models need, on tiny ones with the limits lowered, and ONNX's int8 products."""

import numpy as np
import onnx
import pytest

import tfasr
from tests.support import ROOT, servable_of
from tfasr import storage
from tfasr.errors import TfasrError
from tfasr.exporting import matrices, onnx_model
from tfasr.exporting.onnx_graphs import all_graphs
from tfasr.inference.runner import pad
from tfasr.loading import load_any

pytestmark = pytest.mark.slow


@pytest.fixture
def counts_as_large(monkeypatch):
    monkeypatch.setattr(matrices, "_LARGE_MODEL_WEIGHTS", 0)
    monkeypatch.setattr(matrices, "_MIN_SIDE", 8)
    monkeypatch.setattr(onnx_model, "_MAX_INLINE_BYTES", 0)


def frame_scores(model, inputs):
    return servable_of(model).signatures["serving_default"].function(inputs)["frame_scores"].numpy()


@pytest.mark.parametrize(("kind", "quantize"), [("parakeet", False), ("transducer", True)])
def test_a_large_litert_model_has_its_matrices_after_the_flatbuffer(
    counts_as_large, live, babble, tmp_path, kind, quantize
):
    from ai_edge_litert import schema_py_generated as schema

    model = tfasr.load(ROOT / "tests/pretrained/parakeet/tdt") if kind == "parakeet" else live(kind)
    inputs = pad([babble(8000), babble(3000, 1)])
    model.export(path := tmp_path / "model.tflite", quantize=quantize)  # this also compares tokens and streams
    served = load_any(path).serve(inputs)
    np.testing.assert_allclose(served["frame_scores"], frame_scores(model, inputs), atol=0.1 if quantize else 1e-3)
    root = schema.Model.GetRootAs(path.read_bytes())
    outside = sum(buffer.Size() for buffer in map(root.Buffers, range(root.BuffersLength())) if buffer.Offset())
    weights = sum(np.prod(weight.shape) for weight in matrices.detach(servable_of(model))[1].values())
    assert 1 <= outside / weights < 2.5 if quantize else 4 <= outside / weights < 5


def test_a_large_onnx_model_travels_with_its_data_file_and_replaces_an_older_one(counts_as_large, live, babble):
    model, inputs, folder = live("transducer"), pad([babble(8000), babble(3000, 1)]), "memory://large"
    others = ["model.onnx.notes.data", "other.onnx.0123abcd.data"]
    for name in ("model.onnx.0123abcd.data", *others):
        storage.write_bytes(f"{folder}/{name}", b"old")
    report = model.export(path := f"{folder}/model.onnx")
    (data_file,) = set(storage.list_dir(folder)) - {"model.onnx", *others}
    assert len(storage.list_dir(folder)) == 4
    assert report.size == sum(len(storage.read_bytes(f"{folder}/{name}")) for name in ("model.onnx", data_file))
    np.testing.assert_allclose(load_any(path).serve(inputs)["frame_scores"], frame_scores(model, inputs), atol=1e-3)
    storage.remove(f"{folder}/{data_file}")
    with pytest.raises(TfasrError, match=data_file):
        load_any(path)
    storage.remove(folder)


def test_int8_onnx_multiplies_integers_that_cannot_overflow_and_keeps_clips_apart(live, babble, tmp_path):
    model, quiet = live("efficient"), babble(4000)
    model.export(path := tmp_path / "small.onnx", quantize=True)
    main = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in main.initializer}
    graphs = list(all_graphs(main))
    graphs = [graph for graph in graphs if any("MatMul" in node.op_type for node in graph.node)]
    assert len(graphs) == 4  # the greedy loop and the search's two steps are quantized too
    for graph in graphs:
        assert not any(node.domain for node in graph.node)
        products = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
        # AVX2 adds each pair of uint8 x int8 products in 16 bits, and no other CPU would show an overflow.
        assert products and all(2 * 255 * int(np.abs(matrix).max()) < 2**15 for matrix in products)

    exported = load_any(path)
    alone, beside = (exported.serve(pad([quiet, other])) for other in (quiet, 5 * babble(4000, 1)))
    np.testing.assert_allclose(alone["frame_scores"][:1], frame_scores(model, pad([quiet])), atol=0.1)
    np.testing.assert_array_equal(alone["frame_scores"][0], beside["frame_scores"][0])
