"""Tracing networks into ONNX graphs, each checked against PyTorch.

scripts/make_graphs.py makes the engine's weightless graphs with this, and an export fills the same ones.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn

from raincap.engines.runtime import Session
from raincap.errors import ModelError
from raincap.networks.backbone import Backbone
from raincap.networks.gate import Gate
from raincap.networks.restorer import GRID, Restorer
from raincap.networks.tensors import to_tensor
from raincap.research.exporting.equivalents import Equivalents
from raincap.system.cores import count_threads
from raincap.weather.api import add_rain

OPSET = 18
LEAST_SIDE = max(GRID)  # The restorer learned on nothing smaller.
TOLERANCE = 1e-3  # of an output's largest value
_GREY_LEVEL = 1 / 255  # The restorer's tolerance: dividing by a small T magnifies its rounding errors.
_ANY_SIZE = {2: "height", 3: "width"}
_SIZES = ((1, LEAST_SIDE, LEAST_SIDE), (1, 131, 78), (1, 341, 512))


@dataclass(frozen=True)
class Graph:
    """The sizes are a batch, a height and a width. It is traced at sides that need padding and resizing."""

    run: Callable[..., Sequence[Tensor]]
    weights: nn.Module  # all that `run` uses
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    free_axes: dict[int, str]
    traced: tuple[int, int, int] = (1, 131, 149)
    checked: Sequence[tuple[int, int, int]] = _SIZES
    tolerance: float = TOLERANCE
    feed: Callable[[Tensor], list[Tensor]] = lambda photos: [photos]  # its inputs, for some photos


def restorer_graph(restorer: Restorer) -> Graph:
    outputs, axes = ("restored", "light", "transmission", "streaks"), {0: "batch", **_ANY_SIZE}
    sizes = [*_SIZES[::2], (2, 131, 78)]
    return Graph(restorer.outputs, restorer, ("rainy",), outputs, axes, (2, 521, 779), sizes, _GREY_LEVEL)


def gate_graph(gate: Gate, restorer: Restorer) -> Graph:
    inputs = ("rainy", "light", "transmission", "streaks")
    return Graph(gate.judge, gate, inputs, ("chance", "log_odds"), _ANY_SIZE, feed=partial(_with_layers, restorer, 1))


def filter_graph(work: Callable[..., Tensor], restorer: Restorer | None = None) -> Graph:
    """Of a function with no weights, of a photo and, if there is a restorer, its T and S."""
    inputs = ("rainy", "transmission", "streaks") if restorer else ("rainy",)
    feed = partial(_with_layers, restorer, 2) if restorer else Graph.feed
    return Graph(lambda *maps: (work(*maps),), nn.Module(), inputs, ("filtered",), _ANY_SIZE, feed=feed)


def encoder_graph(backbone: Backbone, source: nn.Module) -> Graph:
    def encode(pixels: Tensor) -> tuple[Tensor]:
        return (backbone.encode(pixels, source),)

    weights, side = nn.ModuleList([backbone, source]), backbone.input_size
    return Graph(encode, weights, ("pixels",), ("features",), {0: "batch"}, (2, side, side), [(1, side, side)])


@torch.no_grad()
def write(graph: Graph, path: Path, weightless: Path | None = None) -> float:
    """Write the graph, and give its largest difference from PyTorch. Raises ModelError if that is too large.

    Filling a `weightless` copy of it is much quicker than tracing.
    """
    cases = [graph.feed(_rainy_photos(*size)) for size in graph.checked]
    expected = [graph.run(*each) for each in cases]  # First, so that no weights are read while tracing.
    if weightless:
        model, weights = onnx.load(weightless, load_external_data=False), graph.weights.state_dict()
        for tensor in (each for each in model.graph.initializer if each.name in weights):
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
        onnx.save(model, path)
    else:
        _trace(graph, path)
    return check(path, cases, expected, graph.tolerance)


def _trace(graph: Graph, path: Path) -> None:
    with _quiet():
        try:
            program = torch.onnx.export(
                _Portable(graph).eval(),
                (graph.feed(torch.zeros(graph.traced[0], 3, *graph.traced[1:])),),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=[[graph.free_axes] * len(graph.inputs)],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(f"{path.name}: torch {torch.__version__} cannot export this network: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    for value in list(program.model.graph.initializers.values()):
        value.name = str(value.name).removeprefix("weights.")  # as a model folder has it
    program.save(path)


def check(
    path: Path, cases: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]], limit: float = TOLERANCE
) -> float:
    """The largest difference of any output, as a share of that output's largest value if that is above 1."""
    session, worst = Session(path, count_threads()), 0.0
    for inputs, outputs in zip(cases, expected, strict=True):
        results = session(*(each.numpy() for each in inputs))
        for name, found, wanted in zip(session.outputs, results, outputs, strict=True):
            difference = float(np.abs(found - wanted.numpy()).max() / max(1.0, wanted.abs().max().item()))
            if not difference <= limit:
                raise ModelError(
                    f"{path.name}: '{name}' differs from PyTorch's by {difference:.2g}, and the limit is "
                    f"{limit:.2g}. Nothing was exported. Try other versions of torch, onnxscript and onnxruntime."
                )
            worst = max(worst, difference)
    return worst


class _Portable(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.weights, self.run = graph.weights, graph.run

    def forward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        with Equivalents():
            return self.run(*inputs)


def _with_layers(restorer: Restorer, first: int, rainy: Tensor) -> list[Tensor]:
    return [each.contiguous() for each in (rainy, *restorer.outputs(rainy)[first:])]


def _rainy_photos(count: int, height: int, width: int) -> Tensor:
    colours = np.random.default_rng(0).integers(0, 256, (count, 6, 8, 3), np.uint8)
    scenes = [Image.fromarray(each).resize((width, height), Image.Resampling.BICUBIC) for each in colours]
    return torch.cat([to_tensor(add_rain(scene)) for scene in scenes]).contiguous()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of torchvision being absent."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
