"""A BLIP, GIT or VisionEncoderDecoder model as a backbone, with low-rank adapters as the source encoder."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from raincap.errors import DataError, ModelError
from raincap.model.local import model_id
from raincap.model.sentences import Sentence, tidy
from raincap.model.settings import TransformersSettings
from raincap.networks.adapters import LowRank
from raincap.networks.backbone import Backbone, View
from raincap.networks.identify import Description, describe
from raincap.system import hub


class Pretrained(Backbone):
    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: TransformersSettings) -> None:
        super().__init__()
        self.settings = settings
        folder = hub.fetch(settings.name, settings.revision, tokenizer=True)
        hub.require_files(folder, settings.name, tokenizer=True)
        about = describe(folder, settings.name)
        with hub.reading(settings.name), torch.random.fork_rng([]):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.model = _read_model(folder, settings.name, about)
        self.vision = self.model.get_submodule(about.family.encoder)
        self.model.set_submodule(about.family.encoder, _GivenFeatures(self.vision.config))
        self.input_size, self.encoder_id = about.input_size, model_id(settings.name, folder)

        pixels = about.normalisation
        white = 255 * (pixels.rescale_factor if pixels.do_rescale else 1)
        mean, deviation = (pixels.image_mean, pixels.image_std) if pixels.do_normalize else (0.0, 1.0)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1) / white, persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1) / white, persistent=False)

        blip = about.config.model_type == "blip"  # It ends a caption with [SEP], whatever its settings say.
        ends = about.config.text_config.sep_token_id if blip else self.model.generation_config.eos_token_id
        self.ends = set(ends) if isinstance(ends, list) else {ends}

    @property
    def source_id(self) -> str:  # type: ignore[override]
        return repr(self.settings.strength)

    @property
    def decoder_id(self) -> str:  # type: ignore[override]
        return repr((self.encoder_id, self.settings))

    def new_source(self) -> nn.Module:
        rank, layers = self.settings.rank, self._adapted_layers()
        return nn.ModuleDict(
            {name: LowRank(each.in_features, each.out_features, rank) for name, each in layers.items()}
        )

    def check_view(self, side: int, depth: int) -> None:
        if side != self.input_size or depth:
            raise DataError(f"This encoder is trained whole: give no window but {self.input_size}, and depths = [0].")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        scale = self.settings.strength if view is None else 1.0  # Training always gives a view.
        with ExitStack() as hooks:
            if source is not None:
                for name, layer in self._adapted_layers().items():
                    hooks.enter_context(layer.register_forward_hook(partial(_adapt, source.get_submodule(name), scale)))
            return self.vision(pixel_values=(images - self.mean) / self.deviation).last_hidden_state

    @torch.no_grad()
    def caption(self, features: Tensor) -> list[Sentence]:
        with hub.quietly():
            written = self.model.generate(
                pixel_values=features[:, None],
                max_new_tokens=self.settings.max_tokens,
                num_beams=self.settings.beam,
                num_return_sequences=1,
                do_sample=False,
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return [self._sentence(written, photo) for photo in range(len(features))]

    def _sentence(self, written: Any, photo: int) -> Sentence:
        tokens = written.sequences[photo, 1:].tolist()
        end = next((place for place, token in enumerate(tokens) if token in self.ends), None)
        scored = tokens if end is None else tokens[: end + 1]
        rows = written.beam_indices[photo].tolist() if self.settings.beam > 1 else [photo] * len(scored)
        log_p = [written.logits[step][rows[step]].log_softmax(-1)[token].item() for step, token in enumerate(scored)]
        text = self.tokenizer.decode(tokens[:end], skip_special_tokens=True)
        return Sentence(tidy(text, cut_short=end is None), math.exp(sum(log_p) / len(log_p)))

    def _adapted_layers(self) -> dict[str, nn.Linear]:
        """Every linear layer of the first blocks. The blocks are the members of the innermost lists."""
        lists = [each for each in self.vision.modules() if isinstance(each, nn.ModuleList)]
        blocks = [block for each in lists for block in each if not any(part in lists for part in block.modules())]
        return {
            f"{name.replace('.', '_')}_{number}": layer
            for number, block in enumerate(blocks[: self.settings.blocks])
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear)
        }


class _GivenFeatures(nn.Module):
    """Takes the encoder's place, so that each family's own `generate` starts from features [B, 1, L, D]."""

    main_input_name = "pixel_values"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def forward(self, pixel_values: Tensor, **_: Any) -> Any:
        return BaseModelOutput(last_hidden_state=pixel_values[:, 0])


def _adapt(adapter: nn.Module, scale: float, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + adapter(inputs[0], scale)


def _read_model(folder: Path, name: str, about: Description) -> Any:
    model, loading = getattr(transformers, about.family.model_class).from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, local_files_only=True, output_loading_info=True
    )
    # transformers fills what is missing with random numbers. No caption depends on the pooler.
    if missing := sorted(key for key in loading["missing_keys"] if ".pooler." not in key):
        raise ModelError(f"{name} lacks {len(missing)} of a captioner's weights, such as {missing[0]}.")
    return model
