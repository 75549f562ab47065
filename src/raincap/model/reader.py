"""The weather reader. Restoring and matching are there to remove the weather, so it looks at the photo as it came."""

import math
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from raincap.errors import ModelError
from raincap.facts import FAIR, PLACES, THINGS, THRESHOLD, WEATHERS, Facts
from raincap.model.folder import ModelFolder
from raincap.model.local import model_id
from raincap.model.pixels import LIGHTING
from raincap.model.settings import ReaderSettings
from raincap.model.weight_files import Checkpoint, Layer
from raincap.system import hub

FLAGS = ("flood", "night", "person", "vehicle")  # These are independent of each other. The weathers exclude each other.
SOUGHT = ("flood", "person", "vehicle")  # The flags that the captioner's features help to find.
OUTPUTS = (1 + len(WEATHERS), len(FLAGS), len(WEATHERS))  # fair or each weather, each flag, each weather's strength
SURROUNDINGS = (len(PLACES), 1, 1, len(THINGS))  # each place, being a graphic, the visibility, and each thing
HIDDEN = 16
LIGHTING_REPEATS = 32  # So that under one penalty these few values count beside the thousands of DINOv2.
_SURE_GRAPHIC = 2.0  # log-odds. A photo that is taken for a graphic would lose its caption.
_MOST_VISIBILITY = (0.61, 0.19)  # in light and in thick fog or dust: 0.1 above a line through the training labels
_NO_DISTANCE = ("indoors", "other")  # places with nothing far in view


class DinoSizes(BaseModel):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    patch_size: int
    layer_norm_eps: float = 1e-6


class DinoFiles:
    """The files of the frozen DINOv2 (Oquab et al., 2023) that the reader looks through, downloaded if need be."""

    def __init__(self, settings: ReaderSettings) -> None:
        self.settings = settings
        self.folder = folder = hub.fetch(settings.name, settings.revision)
        with hub.checking(settings.name):
            hub.require_type(folder, settings.name, "dinov2")
            self.sizes = sizes = DinoSizes.model_validate_json((folder / "config.json").read_bytes())
            self.checkpoint = Checkpoint(folder)
        if settings.side % sizes.patch_size or max(settings.blocks) > sizes.num_hidden_layers:
            raise ModelError(
                f"{settings.name} has {sizes.num_hidden_layers} blocks and patches of {sizes.patch_size} px, "
                "which the reader's `blocks` and `side` do not fit."
            )
        self.id = model_id(settings.name, folder)
        pooled = 3 * len(settings.blocks) * sizes.hidden_size
        self.embedding_size = pooled + settings.surroundings * LIGHTING * LIGHTING_REPEATS

    def block(self, number: int) -> tuple[list[tuple[np.ndarray, np.ndarray]], list[Layer]]:
        """Its two norms; and its query, key, value, output and MLP layers, with the layer scales folded in."""
        weights, at = self.checkpoint, f"encoder.layer.{number}"

        def scaled(name: str, which: int) -> Layer:
            scale = weights[f"{at}.layer_scale{which}.lambda1"]
            return scale[:, None] * weights[f"{at}.{name}.weight"], scale * weights[f"{at}.{name}.bias"]

        layers = [weights.linear(f"{at}.attention.attention.{part}") for part in ("query", "key", "value")]
        layers += [scaled("attention.output.dense", 1), weights.linear(f"{at}.mlp.fc1"), scaled("mlp.fc2", 2)]
        return [weights.norm(f"{at}.norm{which}") for which in (1, 2)], layers

    def pool(self, states: list[np.ndarray]) -> np.ndarray:
        """[1, size]: the class token, mean patch and largest patch values, of the tokens after a few blocks."""
        tokens = _layer_norm(np.stack([states[block - 1] for block in self.settings.blocks]))
        return np.stack([tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].max(1)], 1).reshape(1, -1)


class WeatherReader:
    """Linear in the embedding. A small person is lost there, so things are also sought in each feature."""

    def __init__(self, folder: ModelFolder, embedding_size: int) -> None:
        size = folder.manifest.reader.feature_size
        shapes: dict[str, tuple[int, ...]] = {"sharpness": (1 + len(FLAGS),)}
        for name, inputs in {"look": embedding_size, "cell": size}.items():
            shapes |= {f"{name}.mean": (inputs,), f"{name}.spread": (inputs,)}
        layers = {
            "overall": (sum(OUTPUTS), embedding_size),
            "finder.0": (HIDDEN, size),
            "finder.2": (len(SOUGHT), HIDDEN),
        }
        if folder.manifest.reader.surroundings:
            layers["surroundings"] = (sum(SURROUNDINGS), embedding_size)
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        self.weights = folder.fitting("reader", shapes)

    def read(self, embedding: np.ndarray, features: np.ndarray | None) -> Facts:
        """Of one photo: its embedding [1, size] and its features [L, D]. With no features, SOUGHT are not told."""
        embedding = self._standardised("look", embedding)
        weather, flags, strength = self._outputs("overall", embedding, OUTPUTS)
        if features is not None:
            flags[[FLAGS.index(thing) for thing in SOUGHT]] += self._find(features)
        weather, flags = weather * self.weights["sharpness"][0], flags * self.weights["sharpness"][1:]
        chances = np.exp([*(weather - np.logaddexp.reduce(weather))[1:], *-np.logaddexp(0, -flags)]).tolist()
        told = zip((*WEATHERS, *FLAGS), chances, strict=True)
        tags = {tag: chance for tag, chance in told if features is not None or tag not in SOUGHT}
        facts = Facts(tags, 2 + float(strength[weather[1:].argmax()]))
        return self._with_surroundings(facts, embedding) if "surroundings.bias" in self.weights else facts

    def _find(self, features: np.ndarray) -> np.ndarray:
        """One feature that is sure decides."""
        hidden = self._linear("finder.0", self._standardised("cell", _layer_norm(features)))
        found = self._linear("finder.2", hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2)  # GELU
        return np.logaddexp.reduce(found) - math.log(len(features))

    def _with_surroundings(self, facts: Facts, embedding: np.ndarray) -> Facts:
        logits, (graphic,), (visibility,), things = self._outputs("surroundings", embedding, SURROUNDINGS)
        if graphic > _SURE_GRAPHIC:
            return Facts(dict.fromkeys(facts.tags, 0.0), graphic=True)
        places = dict(zip(PLACES, np.exp(logits - np.logaddexp.reduce(logits)).tolist(), strict=True))
        near = sum(places[place] for place in _NO_DISTANCE) >= THRESHOLD and facts.weather == FAIR
        most = np.interp(facts.strength, (1, 3), _MOST_VISIBILITY) if facts.weather in ("fog", "dust") else 1
        seen_through = None if near or facts.holds("night") else float(np.clip(visibility, 0, most))
        evident = dict(zip(THINGS, np.exp(-np.logaddexp(0, -things)).tolist(), strict=True))
        return replace(facts, places=places, visibility=seen_through, evident=evident)

    def _outputs(self, name: str, embedding: np.ndarray, sizes: tuple[int, ...]) -> list[np.ndarray]:
        return np.split(self._linear(name, embedding)[0].astype(float), np.cumsum(sizes)[:-1])

    def _standardised(self, name: str, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.weights[f"{name}.mean"]) / self.weights[f"{name}.spread"]).clip(-5, 5)

    def _linear(self, name: str, rows: np.ndarray) -> np.ndarray:
        return np.einsum("ni,oi->no", rows, self.weights[f"{name}.weight"]) + self.weights[f"{name}.bias"]


def _layer_norm(rows: np.ndarray) -> np.ndarray:
    return (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
