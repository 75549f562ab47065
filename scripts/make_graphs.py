"""Traces the ONNX engine's weightless graphs from the PyTorch networks. Run it after changing one of those."""

import json
import tempfile
from pathlib import Path

import onnx
import torch

from raincap.engines.onnx import GRAPHS
from raincap.engines.torch import TorchEngine
from raincap.model.folder import ModelFolder
from raincap.networks.tensor_filters import gently, normalise_contrast
from raincap.research.exporting import graphs


def without_weights(path: Path, shapes: dict[str, list[int]]) -> bytes:
    model = onnx.load(path)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in shapes]
    if len(weights) < len(shapes):
        raise SystemExit(f"{path.name}: tracing has folded or joined some weights, so they could not be filled in.")
    for tensor in weights:
        onnx.external_data_helper.set_external_data(tensor, "filled-in-at-load")
        tensor.ClearField("raw_data")
    for value in (*model.graph.initializer, *model.graph.input, *model.graph.output, model.graph):
        value.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    return model.SerializeToString()


def main() -> None:
    engine = TorchEngine(ModelFolder.find("default"), torch.device("cpu"))
    restorer, shapes = engine.restorer("restorer"), {}
    made = {
        "restorer": graphs.restorer_graph(restorer),
        "gate": graphs.gate_graph(engine.gate_network, restorer),
        "gently": graphs.filter_graph(gently, restorer),
        "contrast": graphs.filter_graph(normalise_contrast),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, graph in made.items():
            difference = graphs.write(graph, path := Path(scratch, f"{name}.onnx"))
            shapes[name] = {key: list(tensor.shape) for key, tensor in graph.weights.state_dict().items()}
            (GRAPHS / path.name).write_bytes(without_weights(path, shapes[name]))
            print(f"{path.name} is within {difference:.1e} of PyTorch")
    (GRAPHS / "shapes.json").write_text(json.dumps(shapes) + "\n")


if __name__ == "__main__":
    main()
