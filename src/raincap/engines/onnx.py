"""The ONNX Runtime engine, for SmolVLM models on a CPU. At every speed but "accurate" it multiplies in int8.

The restorer and the other small networks are graphs that come with raincap and hold no weights. The transformers'
graphs are written from their weight files on first use, and cached.
"""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np

from raincap.engines.interface import EncoderName, Engine, Layers, RestorerName, Sides
from raincap.engines.runtime import Session, prepared
from raincap.media.filters import bicubic
from raincap.model import smolvlm
from raincap.model.choices import Speed
from raincap.model.decoding import Decoder
from raincap.model.folder import Manifest, ModelFolder, StageName
from raincap.model.merging import merge
from raincap.model.pixels import to_patches
from raincap.model.settings import RestorerSettings, SmolVLMSettings
from raincap.model.smolvlm import SmolVLMFiles
from raincap.system import hub
from raincap.system.cores import count_threads

GRAPHS = Path(__file__).with_name("graphs")


def why_not(manifest: Manifest, *, captions: bool) -> str | None:
    """Why this engine cannot run the model, if it cannot."""
    if captions and manifest.backbone.kind != "smolvlm":
        return f"runs only SmolVLM, and this model's backbone is of the kind '{manifest.backbone.kind}'"
    if manifest.restorer != RestorerSettings():
        return "runs only the usual restorer, and this model has other [restorer] settings"
    return None


class OnnxEngine(Engine):
    name = "onnx"

    def __init__(self, folder: ModelFolder, speed: Speed = "balanced") -> None:
        super().__init__(folder, speed)
        self.threads, self.int8 = count_threads(), speed != "accurate"

    @cached_property
    def model(self) -> SmolVLMFiles:
        return SmolVLMFiles(cast(SmolVLMSettings, self.folder.manifest.backbone), self.speed)

    def restorer(self, stage: RestorerName) -> Session:
        return self._packaged("restorer", stage, "restorer." if stage == "match" else "")

    def restore(self, restorer: RestorerName, rainy: np.ndarray) -> Layers:
        return Layers(*self.restorer(restorer)(rainy))

    def gate(self, rainy: np.ndarray, layers: Layers) -> float:
        return self._packaged("gate", "gate")(rainy, *layers[1:])[0].item()

    def restore_gently(self, rainy: np.ndarray, layers: Layers) -> np.ndarray:
        return self._packaged("gently")(rainy, layers.transmission, layers.streaks)[0]

    def normalise_contrast(self, rainy: np.ndarray) -> np.ndarray:
        return self._packaged("contrast")(rainy)[0]

    def enlarge(self, photo: np.ndarray, side: int) -> np.ndarray:
        return np.stack([bicubic(plane, (side, side)) for plane in photo[0]])[None].clip(0, 1)

    @property
    def sides(self) -> Sides:
        return Sides(self.model.vision.image_size, self.model.quick_size)

    def encode(self, encoder: EncoderName, photos: np.ndarray) -> np.ndarray:
        model, patch = self.model, self.model.vision.patch_size
        grid, side = model.vision.image_size // patch, photos.shape[-1] // patch
        places, cells = smolvlm.nearest_cells(grid, side).ravel(), smolvlm.feature_cells(side, grid, model.scale)
        stage = encoder if encoder in ("source", "match") else None
        first, rest = (
            self._smolvlm(part, stage, int8=self.int8 and encoder != "target")
            for part in ("patch_encoder", "token_encoder")
        )
        features = []
        for photo in photos:
            (patches,) = first(to_patches(2 * photo[None] - 1, patch), places)
            group, sizes = merge(patches, {"target": 1.0, "clear": model.keep_clear}.get(encoder, model.keep))
            merged = np.add.reduceat(patches[group.argsort()], sizes.cumsum() - sizes) / np.float32(sizes[:, None])
            bias = np.broadcast_to(np.log(sizes, dtype=np.float32), (1, 1, len(sizes), len(sizes)))
            features += rest(patches, merged, group, bias, cells)
        return np.stack(features)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, lambda styled: partial(self._language, styled), styled=self.folder.has("style"))

    def _language(
        self,
        styled: bool,
        inputs: np.ndarray,
        positions: np.ndarray,
        sees: np.ndarray,
        wanted: Sequence[int],
        past: Sequence[np.ndarray] = (),
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        model, session = self.model, self._smolvlm("language", "style" if styled else None, int8=self.int8)
        mask = np.where(sees, np.float32(0), np.float32(-np.inf))[:, None]
        mask = np.tile(mask, (model.text.num_attention_heads // model.shared, 1))
        nothing = np.empty((len(inputs), model.shared, 0, model.head_size), np.float32)
        past = past or [nothing] * (2 * model.text.num_hidden_layers)
        logits, *known = session(inputs, np.array(wanted, np.int64), *model.rotation(positions), mask, *past)
        return logits.reshape(len(inputs), len(wanted), -1), known

    def dino_states(self, pixels: np.ndarray) -> list[np.ndarray]:
        def load() -> Session:
            with hub.checking(self.dino.settings.name):
                return self._written("dino", (self.dino.id, self.dino.settings.side), self.int8, self.dino)

        return self._once("dino", load)(to_patches(pixels, self.dino.sizes.patch_size))

    def detr_states(self, pixels: np.ndarray) -> np.ndarray:
        def load() -> Session:
            ranges = self.detr_ranges
            with hub.checking(self.detr.settings.name):
                return self._written("detr", (self.detr.id, ranges.tolist()), self.int8, self.detr, ranges)

        return self._once("detr", load)(pixels, self.detr.positions(pixels))[0]

    def encoder_id(self, encoder: EncoderName) -> str:
        model, weights = self.model, self.folder.digest(encoder) if encoder in ("source", "match") else ""
        how = () if encoder == "target" else (self.int8, model.settings.strength, model.keep, model.keep_clear)
        return repr((self.name, model.id, how, weights))

    @property
    def decoder_id(self) -> str:
        settings = self.model.settings.model_dump_json()
        return repr((self.name, self.model.id, settings, self.int8, self.model.beam, self.folder.digest("style")))

    def _packaged(self, graph: str, stage: StageName | None = None, prefix: str = "") -> Session:
        def load() -> Session:
            shapes = json.loads((GRAPHS / "shapes.json").read_bytes())[graph]
            weights = self.folder.fitting(stage, shapes, prefix) if stage else None
            return Session(GRAPHS / f"{graph}.onnx", self.threads, weights)

        return self._once((graph, stage), load)

    def _smolvlm(self, part: str, stage: StageName | None, *, int8: bool) -> Session:
        def load() -> Session:
            adapters = self.model.adapters(self.folder, stage) if stage else {}
            identity = self.model.id, stage and (self.folder.digest(stage), self.model.settings.strength)
            with hub.checking(self.model.settings.name):
                return self._written(part, identity, int8, self.model, adapters)

        return self._once((part, stage, int8), load)

    def _written(self, network: str, identity: object, int8: bool, *arguments: object) -> Session:
        def write(path: Path) -> None:
            # A start that finds its graphs has no need of `onnx`.
            from raincap.engines import detr_graph, graph, transformers

            with graph.writing(path, int8=int8) as blank:
                getattr(detr_graph if network == "detr" else transformers, network)(blank, *arguments)

        return prepared(
            (network, identity, int8), write, partial(Session, threads=self.threads, fuse=network != "language")
        )
