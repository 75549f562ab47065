"""The PyTorch engine, for GPUs and for every backbone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raincap.engines.interface import EncoderName, Engine, Layers, RestorerName, Sides
from raincap.engines.methods import Method, Prepared
from raincap.model.choices import Speed
from raincap.model.decoding import OnText
from raincap.model.folder import ModelFolder, StageName, fingerprint
from raincap.model.sentences import Request, Sentence
from raincap.networks.backbone import Backbone, MatchedEncoder, load_backbone
from raincap.networks.gate import Gate
from raincap.networks.reader_head import Dino
from raincap.networks.restorer import Restorer, build_restorer
from raincap.networks.tensor_filters import gently, normalise_contrast
from raincap.networks.tensors import enlarge
from raincap.system import hub
from raincap.system.devices import pooling_device


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, folder: ModelFolder, device: torch.device, speed: Speed = "balanced") -> None:
        super().__init__(folder, speed)
        self.device, self.on_cpu, self.threads = device, device.type == "cpu", torch.get_num_threads()
        self._stages: dict[StageName, nn.Module] = {}
        self._methods: dict[str, TorchMethod] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.folder, self.speed).to(self.device)

    def restorer(self, stage: RestorerName) -> Restorer:
        return cast(Restorer, self._stage(stage) if stage == "restorer" else self._stage(stage).restorer)

    def source(self, stage: StageName) -> nn.Module:
        return self._stage(stage).get_submodule("source")

    @property
    def gate_network(self) -> Gate:
        return cast(Gate, self._stage("gate"))

    def method(self, name: str) -> "TorchMethod":
        if name not in self._methods:
            self._methods[name] = TorchMethod(self.folder, self.backbone, name, self.device, self)
        return self._methods[name]

    def _stage(self, stage: StageName) -> nn.Module:
        if stage not in self._stages:
            restorer = build_restorer(self.folder.manifest.restorer) if stage in ("restorer", "match") else None
            module: nn.Module = restorer or Gate()
            if stage in ("source", "match"):
                module = MatchedEncoder(restorer, self.backbone.new_source().to(self.device))
            self.folder.load_into(module, stage)
            if stage != "source":
                (restorer or module).to(pooling_device(self.device))
            self._stages[stage] = module.eval()
        return self._stages[stage]

    @torch.no_grad()
    def restore(self, restorer: RestorerName, rainy: np.ndarray) -> Layers:
        return Layers(*(each.cpu().numpy() for each in self.restorer(restorer).outputs(*self._to_pool(rainy))))

    @torch.no_grad()
    def gate(self, rainy: np.ndarray, layers: Layers) -> float:
        return self.gate_network.judge(*self._to_pool(rainy, *layers[1:]))[0].item()

    def restore_gently(self, rainy: np.ndarray, layers: Layers) -> np.ndarray:
        return gently(*self._to_pool(rainy, layers.transmission, layers.streaks)).cpu().numpy()

    def normalise_contrast(self, rainy: np.ndarray) -> np.ndarray:
        return normalise_contrast(*self._to_pool(rainy)).cpu().numpy()

    def enlarge(self, photo: np.ndarray, side: int) -> np.ndarray:
        return enlarge(torch.from_numpy(photo), side).numpy()

    def _to_pool(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.as_tensor(each, device=pooling_device(self.device)) for each in arrays]

    @property
    def sides(self) -> Sides:
        return Sides(self.backbone.input_size, self.backbone.quick_size)

    @property
    def takes_prompts(self) -> bool:  # type: ignore[override]
        return self.backbone.takes_prompts

    @torch.no_grad()
    def encode(self, encoder: EncoderName, photos: np.ndarray) -> np.ndarray:
        images = torch.as_tensor(photos, device=self.device)
        if encoder == "clear":
            return self.backbone.encode_clear(images).cpu().numpy()
        return self.backbone.encode(images, None if encoder == "target" else self.source(encoder)).cpu().numpy()

    def describe(self, features: np.ndarray, request: Request, on_text: OnText | None = None) -> list[Sentence]:
        return self.backbone.describe(torch.as_tensor(features, device=self.device), request, on_text)

    def answer(self, features: np.ndarray, questions: Sequence[str]) -> list[Sentence]:
        return self.backbone.answer(torch.as_tensor(features, device=self.device), questions)

    @cached_property
    def _dino(self) -> Dino:
        with hub.checking(self.dino.settings.name):
            return Dino(self.dino, self.device)

    def dino_states(self, patches: np.ndarray) -> list[np.ndarray]:
        return [each.cpu().numpy() for each in self._dino(torch.as_tensor(patches, device=self.device))]

    def encoder_id(self, encoder: EncoderName) -> str:
        if encoder == "target":
            return self.backbone.encoder_id
        weights = "" if encoder == "clear" else fingerprint(self.source(encoder))
        return self.backbone.encoder_id + self.backbone.source_id + weights

    @property
    def decoder_id(self) -> str:
        return self.backbone.decoder_id


class TorchMethod:
    """A method in tensors, with its modules at hand, for code that trains them or looks inside them."""

    def __init__(
        self,
        folder: ModelFolder,
        backbone: Backbone,
        method: str,
        device: torch.device,
        engine: TorchEngine | None = None,
    ) -> None:
        """With no `engine` to share them with, it loads modules of its own."""
        engine = engine or TorchEngine(folder, device)
        engine.backbone = self.backbone = backbone
        self.method, self.device, self._method = method, device, Method(engine, method)
        _, restorer, encoder = self._method.parts
        self.restorer = engine.restorer(restorer) if restorer else None
        self.source = engine.source(encoder) if encoder in ("source", "match") else None

    def prepare(self, photo: Image.Image) -> Prepared:
        prepared = self._method.prepare(photo)
        return replace(prepared, pixels=torch.as_tensor(prepared.pixels, device=self.device))  # type: ignore[arg-type]

    def encode(self, prepared: Prepared) -> Tensor:
        """Features [1, L, D]."""
        return self.encode_all([prepared])

    def encode_all(self, photos: Sequence[Prepared]) -> Tensor:
        return torch.as_tensor(self._method.encode([_as_array(photo) for photo in photos]), device=self.device)

    def key(self, prepared: Prepared) -> str:
        return self._method.key(_as_array(prepared))


def _as_array(photo: Prepared) -> Prepared:
    return replace(photo, pixels=torch.as_tensor(photo.pixels).cpu().numpy())
