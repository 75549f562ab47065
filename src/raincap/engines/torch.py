"""The PyTorch engine, for GPUs and for every backbone."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from raincap.engines.interface import EncoderName, Engine, Layers, RestorerName, Sides
from raincap.errors import UsageError
from raincap.facts import Facts
from raincap.model.choices import Speed
from raincap.model.decoding import Decoder
from raincap.model.folder import ModelFolder, StageName
from raincap.model.sentences import Sentence
from raincap.networks.backbone import Backbone, MatchedEncoder, load_backbone
from raincap.networks.detr_modules import Detr
from raincap.networks.gate import Gate
from raincap.networks.restorer import Restorer, build_restorer
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.networks.stored_weights import fingerprint, load_stage
from raincap.networks.tensor_filters import gently, normalise_contrast
from raincap.networks.tensors import enlarge
from raincap.system import hub
from raincap.system.devices import pooling_device


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, folder: ModelFolder, device: torch.device, speed: Speed = "balanced") -> None:
        super().__init__(folder, speed)
        self.device, self.on_cpu, self.threads = device, device.type == "cpu", torch.get_num_threads()

    @property
    def backbone(self) -> Backbone:
        return self._once("backbone", lambda: load_backbone(self.folder, self.speed).to(self.device))

    @backbone.setter
    def backbone(self, backbone: Backbone) -> None:
        self._loaded["backbone"] = backbone

    def restorer(self, stage: RestorerName) -> Restorer:
        return cast(Restorer, self._stage(stage) if stage == "restorer" else self._stage(stage).restorer)

    def source(self, stage: StageName) -> nn.Module:
        return self._stage(stage).get_submodule("source")

    @property
    def gate_network(self) -> Gate:
        return cast(Gate, self._stage("gate"))

    def _stage(self, stage: StageName) -> nn.Module:
        def load() -> nn.Module:
            restorer = build_restorer(self.folder.manifest.restorer) if stage in ("restorer", "match") else None
            module: nn.Module = restorer or Gate()
            if stage in ("source", "match"):
                module = MatchedEncoder(restorer, self.backbone.new_source().to(self.device))
            load_stage(self.folder, stage, module)
            if stage != "source":
                (restorer or module).to(pooling_device(self.device))
            return module.eval()

        return self._once(stage, load)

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

    @torch.no_grad()
    def encode(self, encoder: EncoderName, photos: np.ndarray) -> np.ndarray:
        images = torch.as_tensor(photos, device=self.device)
        if encoder == "clear":
            return self.backbone.encode_clear(images).cpu().numpy()
        return self.backbone.encode(images, None if encoder == "target" else self.source(encoder)).cpu().numpy()

    def caption(self, features: np.ndarray, facts: Sequence[Facts] = ()) -> list[Sentence]:
        if isinstance(self.backbone, SmolVLM):
            return super().caption(features, facts)
        return self.backbone.caption(torch.as_tensor(features, device=self.device))

    @property
    def decoder(self) -> Decoder:
        if not isinstance(self.backbone, SmolVLM):
            raise UsageError("This model gives only short captions: it takes neither a prompt nor a call for detail.")
        return self.backbone.decoder

    def _load_dino(self) -> nn.Module:
        from transformers import Dinov2Model  # It takes seconds to import.

        with hub.reading(self.dino.settings.name):
            model: nn.Module = Dinov2Model.from_pretrained(self.dino.folder, dtype=torch.float32, use_safetensors=True)
        return model.to(self.device)

    @torch.no_grad()
    def dino_states(self, pixels: np.ndarray) -> list[np.ndarray]:
        dino = self._once("dino", self._load_dino)
        states = dino(torch.as_tensor(pixels, device=self.device), output_hidden_states=True).hidden_states
        return [each[0].cpu().numpy() for each in states[1:]]

    def _load_detr(self) -> Detr:
        with hub.checking(self.detr.settings.name):
            return Detr(self.detr, self.device)

    def detr_states(self, pixels: np.ndarray) -> np.ndarray:
        inputs = (torch.as_tensor(each, device=self.device) for each in (pixels, self.detr.positions(pixels)))
        return self._once("detr", self._load_detr)(*inputs)[0].cpu().numpy()

    def encoder_id(self, encoder: EncoderName) -> str:
        if encoder == "target":
            return self.backbone.encoder_id
        weights = "" if encoder == "clear" else fingerprint(self.source(encoder))
        return self.backbone.encoder_id + self.backbone.source_id + weights

    @property
    def decoder_id(self) -> str:
        return self.backbone.decoder_id
