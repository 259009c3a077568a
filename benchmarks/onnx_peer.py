"""ONNX Runtime as a peer, on as many threads as einstream has."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import einstream as es
import numpy as np
import onnx
import onnxruntime

from benchmarks import machine
from benchmarks.harness import Array, Call

BLOCK = 32
# MatMulNBits computes in f32 or in int8. On x86 its other levels fall back to f32.
ACCURACY_LEVELS = (1, 4)


def has_vnni() -> bool:
    """Whether the processor multiplies bytes without saturating."""
    info = Path("/proc/cpuinfo")
    return not info.exists() or any(flag in info.read_text() for flag in ("vnni", "asimddp"))


def int8_layer(x: Array, w: es.QuantizedTensor) -> dict[str, Call]:
    """`x @ w`, with a scale for each column."""
    constants = {"w": w.codes, "scales": w.scales}
    product = node("DynamicQuantizeMatMul", ["x", *constants], "y", domain="com.microsoft")
    return {"DynamicQuantizeMatMul": session([product], {"x": x}, constants)}


def int4_layer(x: Array, w: es.QuantizedTensor) -> dict[str, Call]:
    """`x @ w.T`, with a scale for each 32 of a row."""
    outputs, depth = w.shape
    # The peer's codes are unsigned, with zero at 8.
    constants = {"w": (w.packed ^ 0x88).reshape(outputs, -1, BLOCK // 2), "s": w.scales.ravel()}
    options = {"domain": "com.microsoft", "K": depth, "N": outputs, "bits": 4, "block_size": BLOCK}
    return {
        f"MatMulNBits, accuracy_level {level}": session(
            [node("MatMulNBits", ["x", *constants], "y", accuracy_level=level, **options)],
            {"x": x},
            constants,
        )
        for level in ACCURACY_LEVELS
    }


def node(operator: str, inputs: Sequence[str], output: str, **options: Any) -> onnx.NodeProto:
    return onnx.helper.make_node(operator, inputs, [output], **options)


def session(
    nodes: Sequence[onnx.NodeProto], inputs: Mapping[str, Array], constants: Mapping[str, Any]
) -> Call:
    """Runs the nodes and returns their outputs, which are of the inputs' type."""
    helper = onnx.helper
    kind = helper.np_dtype_to_tensor_dtype(next(iter(inputs.values())).dtype)
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info(name, kind, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info(step.output[0], kind, None) for step in nodes],
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.threads()
    prepared = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {name: np.ascontiguousarray(x) for name, x in inputs.items()}
    return lambda: prepared.run(None, feed)
