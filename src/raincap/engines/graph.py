"""Writing an ONNX graph as one would write a network, with its linear layers in float32 or int8."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from raincap.model.weight_files import Layer
from raincap.system.storage import atomic_path

Value = str  # the name of an array in the graph

_OPSETS, _IR_VERSION = {"": 20, "com.microsoft": 1}, 9
_MICROSOFT = ("FusedMatMul", "MatMulIntegerToFloat", "MultiHeadAttention", "QLinearAdd", "QuickGelu")
_PAGE = 4096  # bytes. Larger arrays go to the file of weights, each at the start of a page.
_BLOCK = 32  # Inputs are rotated in blocks of this many channels.
WEIGHT_LEVELS = 63  # Seven bits: AVX2 adds pairs of products in 16 bits, which eight would overflow.
_INPUT_LEVELS = 127
_ROWS_AT_ONCE = 1024  # of a weight that is being quantised


class Graph:
    """Each of ONNX's operators is a method, such as `graph.Add(a, b)`. An argument may be an array or a list."""

    def __init__(self, weights: BinaryIO, location: str, *, int8: bool) -> None:
        self.weights, self.location, self.int8 = weights, location, int8
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.constants: list[Any] = []

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return partial(self._node, operator)

    def _node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [each if isinstance(each, Value) else self._constant(np.asarray(each)) for each in inputs]
        results = [f"{operator}{len(self.nodes)}.{number}" for number in range(outputs)]
        domain = "com.microsoft" if operator in _MICROSOFT else ""
        self.nodes.append(helper.make_node(operator, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def _constant(self, array: np.ndarray) -> Value:
        name = f"constant{len(self.constants)}"
        if array.nbytes <= _PAGE:
            self.constants.append(numpy_helper.from_array(array, name))
            return name
        self.weights.write(bytes(-self.weights.tell() % _PAGE))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": self.location, "offset": self.weights.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.write(np.ascontiguousarray(array).data)
        self.constants.append(tensor)
        return name

    def input(self, name: str, shape: Sequence[int | str], *, integers: bool = False) -> Value:
        kind = TensorProto.INT64 if integers else TensorProto.FLOAT
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, *values: Value) -> None:
        self.outputs += [helper.make_tensor_value_info(value, TensorProto.FLOAT, None) for value in values]

    def linear(self, rows: Value, layer: Layer, *, exact: bool = False) -> Value:
        """Of rows [N, inputs]. With `exact`, in float32 whatever the graph's other layers are in."""
        weight, bias = layer
        product = self._int8_product(rows, weight) if self.int8 and not exact else self.MatMul(rows, weight.T)
        return product if bias is None else self.Add(product, bias)

    def _int8_product(self, rows: Value, weight: np.ndarray) -> Value:
        """With a scale for each row and for each output, so that no row depends on those beside it.

        A transformer has a few channels far larger than the rest, which would leave the rest no levels. So both
        sides are first rotated by a Hadamard matrix, which spreads them out and leaves the product as it was.
        """
        rotation = _hadamard(math.gcd(weight.shape[1], _BLOCK))
        parts = [_quantise(weight[at : at + _ROWS_AT_ONCE], rotation) for at in range(0, len(weight), _ROWS_AT_ONCE)]
        levels, steps = (np.concatenate(each) for each in zip(*parts, strict=True))
        rotated = self.Reshape(self.MatMul(self.Reshape(rows, [-1, len(rotation)]), rotation), [-1, weight.shape[1]])
        largest = self.Add(self.ReduceMax(self.Abs(rotated), [-1]), np.float32(1e-20))
        step, middle = np.float32(1 / _INPUT_LEVELS), np.uint8(128)
        bytes_ = self.QuantizeLinear(self.Div(rotated, largest), step, middle)
        return self.Mul(self.MatMulIntegerToFloat(bytes_, levels.T, step, steps, middle), largest)


@contextmanager
def writing(path: Path, *, int8: bool) -> Iterator[Graph]:
    """The weights go to a file beside the graph as they come. The graph comes last, so one that is there is whole."""
    data = path.with_suffix(".data")
    with atomic_path(path) as model, atomic_path(data) as partial_data, partial_data.open("wb") as weights:
        yield (graph := Graph(weights, data.name, int8=int8))
        body = helper.make_graph(graph.nodes, path.stem, graph.inputs, graph.outputs, graph.constants)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model.write_bytes(helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _quantise(weight: np.ndarray, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Not `@`, whose last bits depend on the count of threads, and would be rounded to other levels.
    rotated = np.einsum("nk,mk->nm", weight.reshape(-1, len(rotation)), rotation.T.copy()).reshape(weight.shape)
    steps = np.abs(rotated).max(1).clip(1e-20) / WEIGHT_LEVELS
    return np.rint(rotated / steps[:, None]).astype(np.int8), steps


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, orthonormal, with its rows' signs scrambled so that a constant input is spread out too."""
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))  # This generator's numbers never change.
    return (signs * matrix / math.sqrt(size)).astype(np.float32)
