"""ONNX: one file, audio in and token ids out.

A file holds one graph. That of a streaming model has its state as optional inputs, and streams when it is given them.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tfasr.exporting.servable import STREAM, WHOLE, Arrays, Run, Servable, Signature
from tfasr.layers.converting import plain_ops

PACKAGES = ("onnx", "onnxruntime", "tf2onnx")
METADATA_NAME = "tfasr"
_OPSET = 18


def write(model: Servable, path: str, *, quantize: bool) -> None:
    import onnx

    from tfasr.exporting import onnx_graphs

    assert model.signatures
    converted = _convert(model.signatures[WHOLE])
    if STREAM in model.signatures:
        converted.graph.CopyFrom(onnx_graphs.either(converted.graph, _convert(model.signatures[STREAM]).graph))
    onnx_graphs.share_weights(converted.graph)
    if quantize:
        onnx_graphs.quantize(converted.graph)
    onnx.helper.set_model_props(converted, {METADATA_NAME: model.metadata()})
    onnx.checker.check_model(converted, full_check=True)
    onnx.save(converted, path)


def read_metadata(path: str) -> str | None:
    import onnx

    entries = onnx.load(path, load_external_data=False).metadata_props
    return next((entry.value for entry in entries if entry.key == METADATA_NAME), None)


def load(path: str) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(_: str, inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run


@contextlib.contextmanager
def _tf2onnx() -> Iterator[Any]:
    """The converter, with the user's environment put back afterwards: its import sets TensorFlow's log level."""
    before = {name: os.environ.get(name) for name in ("TF_CPP_MIN_LOG_LEVEL", "TF2ONNX_CATCH_ERRORS")}
    # To catch errors, tf2onnx copies the whole graph before each of its passes, which is most of its time.
    os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")
    try:
        import tf2onnx

        yield tf2onnx
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _convert(signature: Signature) -> Any:
    with _tf2onnx() as tf2onnx, plain_ops():
        function = signature.traced()
        converted, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=_OPSET)
    return converted
