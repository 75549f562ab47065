"""The weather reader. Restoring and matching are there to remove the weather, so it looks at the photo as it came."""

import math

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from raincap import hub
from raincap.errors import ModelError
from raincap.facts import TAGS, WEATHERS, Reading
from raincap.model.folder import ModelFolder
from raincap.model.settings import ReaderSettings
from raincap.networks.dino import Dino
from raincap.networks.gate import Standardise
from raincap.networks.pixels import to_square

FLAGS = TAGS[len(WEATHERS) :]  # These are independent of each other. The weathers exclude each other.
THINGS = ("flood", "person", "vehicle")  # The flags that the captioner's features help to find.
_HIDDEN = 16


class Glance:
    """A photo's look: a frozen DINOv2's class token, mean patch and largest patch values, after a few of its blocks."""

    def __init__(self, settings: ReaderSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        folder = hub.fetch(settings.name, settings.revision)
        with hub.checking(settings.name):
            hub.require_type(folder, settings.name, "dinov2")
            self.dino = Dino(folder, settings.side, device)
        sizes = self.dino.sizes
        if settings.side % sizes.patch_size or max(settings.blocks) > sizes.num_hidden_layers:
            raise ModelError(
                f"{settings.name} has {sizes.num_hidden_layers} blocks and patches of {sizes.patch_size} px, "
                "which the reader's `blocks` and `side` do not fit."
            )
        self.size = 3 * len(settings.blocks) * sizes.hidden_size

    @torch.no_grad()
    def __call__(self, photo: Image.Image) -> Tensor:
        """[1, size]."""
        states = self.dino(to_square(photo, self.settings.side).to(self.device))
        tokens = torch.cat([states[block - 1] for block in self.settings.blocks])
        tokens = F.layer_norm(tokens, tokens.shape[-1:])
        return torch.stack([tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].amax(1)], 1).view(1, -1)


class Reader(nn.Module):
    """Linear in the look. A small person is lost at the look's size, so things are also sought in each feature."""

    sharpness: Tensor

    def __init__(self, look_size: int, feature_size: int) -> None:
        super().__init__()
        self.look, self.cell = Standardise(look_size), Standardise(feature_size)
        self.overall = nn.Linear(look_size, 1 + len(WEATHERS) + len(FLAGS) + len(WEATHERS))
        self.finder = nn.Sequential(nn.Linear(feature_size, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, len(THINGS)))
        self.register_buffer("sharpness", torch.ones(1 + len(FLAGS)))  # Calibration scales the logits by these.
        nn.init.zeros_(self.overall.weight)

    def forward(self, looks: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits of fair and each weather [B, 5] and of the flags [B, 4], and each weather's strength [B, 4]."""
        weather, flags, strength = self.overall(self.look(looks)).split(
            [1 + len(WEATHERS), len(FLAGS), len(WEATHERS)], 1
        )
        found = self.finder(self.cell(F.layer_norm(features, features.shape[-1:])))
        found = found.logsumexp(1) - math.log(features.shape[1])  # One feature that is sure decides.
        flags = flags.index_add(1, torch.tensor([FLAGS.index(thing) for thing in THINGS], device=flags.device), found)
        return weather * self.sharpness[0], flags * self.sharpness[1:], 2 + strength

    @torch.no_grad()
    def read(self, look: Tensor, features: Tensor) -> Reading:
        """Of one photo: its look [1, size] and its features [1, L, D]."""
        weather, flags, strength = (each[0] for each in self(look, features.float()))
        chances = torch.cat([weather.softmax(0)[1:], flags.sigmoid()])
        return Reading(dict(zip(TAGS, chances.tolist(), strict=True)), strength[weather[1:].argmax()].item())


def load_reader(folder: ModelFolder, device: torch.device) -> tuple[Glance, Reader] | tuple[None, None]:
    if not folder.has("reader"):
        return None, None
    glance = Glance(folder.manifest.reader, device)
    folder.load_into(reader := Reader(glance.size, folder.manifest.reader.feature_size), "reader")
    return glance, reader.to(device).eval()
