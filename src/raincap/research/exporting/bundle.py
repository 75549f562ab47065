"""Everything that `raincap export` writes. Nothing appears in the folder until all is written and checked."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from raincap import __version__
from raincap.engines.methods import require_method
from raincap.engines.onnx import GRAPHS, why_not
from raincap.engines.torch import TorchEngine
from raincap.errors import UsageError, import_extra
from raincap.facts import THRESHOLD
from raincap.model.folder import ModelFolder
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.research.exporting import graphs, hf_folder
from raincap.system.storage import atomic_path

FORMAT_VERSION = 1
MANIFEST = "export.json"
CAPTIONER = "captioner"
GATE = "gate.onnx"


def export_model(model: str | Path, output: Path, report: Callable[[str], None]) -> list[Path]:
    """Export the `matched` method, replacing files of the same names. Gives what it wrote."""
    folder = ModelFolder.find(model)
    require_method(folder, "matched")
    settings = folder.manifest.backbone
    if Path(settings.name).resolve() in (output.resolve(), (output / CAPTIONER).resolve()):
        raise UsageError(f"{settings.name} holds this model's own backbone; choose another --output")
    import_extra("onnxscript", "export", "Exporting")
    engine = TorchEngine(folder, torch.device("cpu"), "accurate")
    backbone, gated = engine.backbone, folder.has("gate")
    restorer, source = engine.restorer("match"), engine.source("match")
    facts: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "raincap": __version__,
        "backbone": settings.model_dump(mode="json"),
        "clear_below": folder.manifest.clear_below,
        "gate": GATE if gated else None,
        "restore_from": THRESHOLD if gated else None,
        "least_side": graphs.LEAST_SIDE,
        "input_size": backbone.input_size,
        "opset": graphs.OPSET,
        "style": folder.has("style"),
        "captioner": CAPTIONER if isinstance(backbone, SmolVLM) else None,
        "differences": {},
    }
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", output) as hidden:
        staging = Path(hidden)
        usual = not why_not(folder.manifest, captions=False)
        for name, graph, packaged in (
            ("restorer.onnx", graphs.restorer_graph(restorer), usual),
            *([(GATE, graphs.gate_graph(engine.gate_network, restorer), True)] if gated else []),
            ("encoder.onnx", graphs.encoder_graph(backbone, source), False),
        ):
            report(f"exporting {name}")
            difference = graphs.write(graph, staging / name, GRAPHS / name if packaged else None)
            facts["differences"][name] = difference
            report(f"{name} is within {difference:.1e} of PyTorch")
        if isinstance(backbone, SmolVLM):
            hf_folder.write_folder(backbone, source, staging / CAPTIONER)
        else:
            report(f"only the ONNX files are exported: the {settings.kind} backbone gets no Hugging Face folder")
        (staging / "README.md").write_text(_readme(facts), encoding="utf-8")
        (staging / MANIFEST).write_text(json.dumps(facts, indent=2) + "\n")
        return _publish(staging, output)


def _readme(facts: dict[str, Any]) -> str:
    pages = Environment(
        loader=PackageLoader("raincap.research.exporting", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters["repr"] = repr
    return pages.get_template("README.md.jinja").render(facts)


def _publish(staging: Path, output: Path) -> list[Path]:
    """The manifest goes first and comes last, so a folder that has one is whole."""
    written = [output / entry.name for entry in sorted(staging.iterdir())]
    (output / MANIFEST).unlink(missing_ok=True)
    for file in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file.name == MANIFEST):
        with atomic_path(output / file.relative_to(staging)) as partial:
            shutil.move(file, partial)
    return written
