"""The restorer, the gate and the source encoder as ONNX graphs, each checked against PyTorch."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raincap.errors import ModelError, import_extra
from raincap.networks.backbone import Backbone
from raincap.networks.gate import Gate, clues_of
from raincap.networks.pixels import to_tensor
from raincap.networks.restorer import GRID, Estimate, Restorer
from raincap.research.exporting.equivalents import Equivalents
from raincap.weather.api import add_rain
from raincap.weather.equation import invert

OPSET = 18
LEAST_SIDE = max(GRID)  # Below it the restorer resizes with antialiasing, which few runtimes have.
TOLERANCE = 1e-3  # of an output's largest value
_GREY_LEVEL = 1 / 255  # The restorer's tolerance: dividing by a small T magnifies its rounding errors.


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    free_axes: dict[int, str]
    traced: tuple[int, int, int]  # the batch, height and width that it is traced at
    checked: Sequence[tuple[int, int, int]]
    tolerance: float = TOLERANCE
    feed: Callable[[Tensor], list[Tensor]] = lambda photos: [photos]  # its inputs, for some photos


def restorer_graph(restorer: Restorer) -> Graph:
    """Traced at sides that need padding and resizing: those branches are right for every size."""
    outputs = ("restored", "light", "transmission", "streaks")
    sizes = [(1, LEAST_SIDE, LEAST_SIDE), (2, 131, 78), (1, 341, 512)]
    axes = {0: "batch", 2: "height", 3: "width"}
    return Graph(_Restoring(restorer), ("rainy",), outputs, axes, (2, 521, 779), sizes, _GREY_LEVEL)


def gate_graph(gate: Gate, restorer: Restorer) -> Graph:
    """For one photo, and the layers that the restorer's graph gives for it."""

    def feed(rainy: Tensor) -> list[Tensor]:
        return [each.contiguous() for each in (rainy, *_Restoring(restorer)(rainy)[1:])]

    inputs, axes = ("rainy", "light", "transmission", "streaks"), {2: "height", 3: "width"}
    sizes = [(1, LEAST_SIDE, LEAST_SIDE), (1, 131, 78), (1, 341, 512)]
    return Graph(_Gating(gate), inputs, ("chance", "log_odds"), axes, (1, 131, 149), sizes, feed=feed)


def encoder_graph(backbone: Backbone, source: nn.Module) -> Graph:
    side = backbone.input_size
    module = _Encoding(backbone, source)
    return Graph(module, ("pixels",), ("features",), {0: "batch"}, (2, side, side), [(1, side, side)])


def runtime() -> ModuleType:
    """onnxruntime with its telemetry off, once everything that exporting needs is known to be installed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    *_, onnxruntime = (import_extra(name, "export", "Exporting") for name in ("onnx", "onnxscript", "onnxruntime"))
    onnxruntime.disable_telemetry_events()
    return onnxruntime


@torch.no_grad()
def write(graph: Graph, path: Path) -> float:
    """Write the graph, and give its largest difference from PyTorch. Raises ModelError if that is too large."""
    runtime()
    cases = [graph.feed(_rainy_photos(*size)) for size in graph.checked]
    expected = [graph.module(*each) for each in cases]  # First, so that no weights are read while tracing.
    with _quiet():
        try:
            program = torch.onnx.export(
                _Portable(graph.module).eval(),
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
    program.save(path)
    del program
    return check(path, cases, expected, graph.tolerance)


def check(
    path: Path, cases: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]], limit: float = TOLERANCE
) -> float:
    """The largest difference of any output, as a share of that output's largest value if that is above 1."""
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    worst = 0.0
    for inputs, outputs in zip(cases, expected, strict=True):
        results = session.run(None, {at.name: x.numpy() for at, x in zip(session.get_inputs(), inputs, strict=True)})
        for output, found, wanted in zip(session.get_outputs(), results, outputs, strict=True):
            difference = float(np.abs(found - wanted.numpy()).max() / max(1.0, wanted.abs().max().item()))
            if not difference <= limit:
                raise ModelError(
                    f"{path.name}: '{output.name}' differs from PyTorch's by {difference:.2g}, and the limit is "
                    f"{limit:.2g}. Nothing was exported. Try other versions of torch, onnxscript and onnxruntime."
                )
            worst = max(worst, difference)
    return worst


class _Restoring(nn.Module):
    def __init__(self, restorer: Restorer) -> None:
        super().__init__()
        self.restorer = restorer

    def forward(self, rainy: Tensor) -> tuple[Tensor, ...]:
        estimate = self.restorer(rainy)
        return estimate.restored.clamp(0, 1), estimate.light, estimate.transmission, estimate.streaks


class _Gating(nn.Module):
    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, rainy: Tensor, light: Tensor, transmission: Tensor, streaks: Tensor) -> tuple[Tensor, ...]:
        """The gate needs Ĵ before it is clipped. A chance near 0 or 1 hides errors, so the log-odds come too."""
        estimate = Estimate(light, transmission, streaks, invert(rainy, streaks, transmission, light))
        log_odds = self.gate(clues_of(rainy, estimate)[None])
        return log_odds.sigmoid(), log_odds


class _Encoding(nn.Module):
    def __init__(self, backbone: Backbone, source: nn.Module) -> None:
        super().__init__()
        self.backbone, self.source = backbone, source

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.backbone.encode(pixels, self.source),)


class _Portable(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with Equivalents():
            return self.module(*inputs)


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
