"""What a model is made of. Recipes and model folders both hold these settings."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

TokenShare = Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    """Refuses a key that it does not know, so that a misspelling cannot pass for a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RestorerSettings(Settings):
    design: Literal["cascade", "pix2pix"] = "cascade"
    # The channels at each level of the three U-Nets.
    light: tuple[PositiveInt, ...] = Field(default=(16, 24, 32, 48), min_length=2, max_length=8)
    transmission: tuple[PositiveInt, ...] = Field(default=(16, 32, 48, 64, 80), min_length=2, max_length=8)
    streaks: tuple[PositiveInt, ...] = Field(default=(24, 48, 72, 96), min_length=2, max_length=8)
    # For pix2pix. It hides brightness and contrast from the U-Nets, and ties them to the size that they trained on.
    instance_norm: bool = True

    @model_validator(mode="after")
    def _fits_the_grid(self) -> Self:
        if self.design == "cascade" and max(len(self.light), len(self.transmission)) > 7:
            raise ValueError("the cascade's light and transmission U-Nets have at most 7 levels")
        return self


class SmolVLMSettings(Settings):
    # These need no new matching.
    IN_USE: ClassVar[set[str]] = {"prompt", "opening", "max_tokens", "strength", "beam", "length_penalty"}
    IN_USE |= {"style_rank", "style_blocks", "keep", "answers", "avoid"}

    kind: Literal["smolvlm"] = "smolvlm"
    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str = "main"
    prompt: str = "Provide a one-sentence caption for the provided image."
    opening: str = "A"  # The answer is begun with these words.
    max_tokens: PositiveInt = 40
    beam: int = Field(default=1, ge=1, le=8)
    length_penalty: float = Field(default=0.0, ge=0)  # Finished captions are ranked by log p / length^this.
    style_rank: PositiveInt = 8  # of the adapters that the style stage puts on the language model
    style_blocks: PositiveInt = 20  # The last this many of its blocks get them.
    rank: PositiveInt = 16  # of the adapters that make the source encoder
    blocks: PositiveInt = 6  # The first this many encoder blocks get adapters.
    # The adapters' output is scaled by this in use. Trained on small windows, they overshoot on a whole photo.
    strength: float = Field(default=1.0, ge=0, le=1)
    # At the default speed, the source encoder merges its patches into this share. The joint stage trains it to.
    keep: TokenShare = 1.0
    # The style was trained on yes-or-no questions too, so it answers them. Released checkpoints hold this class's repr.
    answers: bool = Field(default=False, repr=False)
    avoid: tuple[str, ...] = Field(default=(), repr=False)  # Phrases that a caption never has after its first word.


class TransformersSettings(Settings):
    """A BLIP, GIT or VisionEncoderDecoder captioner."""

    IN_USE: ClassVar[set[str]] = {"max_tokens", "beam", "strength"}

    kind: Literal["transformers"]
    name: str
    revision: str = "main"
    max_tokens: PositiveInt = 40
    beam: int = Field(default=1, ge=1, le=8)
    rank: PositiveInt = 16  # of the adapters that make the source encoder
    blocks: PositiveInt = 6  # The first this many encoder blocks get adapters.
    strength: float = Field(default=1.0, ge=0, le=1)  # The adapters' output is scaled by this in use.


class AttendTellSettings(Settings):
    IN_USE: ClassVar[set[str]] = {"beam", "length_penalty"}

    kind: Literal["attend-tell"]
    name: str = "microsoft/resnet-50"
    revision: str = "main"
    input_size: int = Field(default=256, ge=32)
    grid: PositiveInt = 14  # The features are pooled to this side.
    embedding: PositiveInt = 512
    attention: PositiveInt = 512
    hidden: PositiveInt = 512
    context: PositiveInt | None = None  # The decoder first projects each feature to this size, to save work.
    min_count: PositiveInt = 5  # Rarer words are left out of the vocabulary.
    max_words: PositiveInt = 50
    beam: PositiveInt = 5
    length_penalty: float = Field(default=0.0, ge=0)  # Finished captions are ranked by log p / length^this.


BackboneSettings = Annotated[SmolVLMSettings | TransformersSettings | AttendTellSettings, Field(discriminator="kind")]


class ReaderSettings(Settings):
    """The frozen DINOv2 that the weather reader looks through."""

    name: str = "facebook/dinov2-small"
    revision: str = "main"
    side: int = Field(default=224, ge=14, le=1036)  # Photos are stretched to this square.
    blocks: tuple[PositiveInt, ...] = Field(default=(3, 6, 9, 12), min_length=1)  # It reads the tokens after these.
    feature_size: PositiveInt = 576  # of each of the backbone's features, in which it also looks
    # It also reads the kind of place, the visibility, and whether this is a photo at all.
    surroundings: bool = Field(default=False, repr=False)  # Released checkpoints rest on this class's repr.


class DetectorSettings(Settings):
    """The frozen DETR that finds people, vehicles and animals."""

    name: str = "facebook/detr-resnet-50"
    revision: str = "main"
    side: int = Field(default=544, ge=32, le=1344)  # It sees a photo with the area of this square.


class ConfidenceSettings(Settings):
    """The weights of a logistic regression on `confidence.signs`, which tells sound captions from wrong ones."""

    bias: float
    weights: dict[Literal["certainty", "reader", "agreement", "place"], float]
    least: float = Field(default=0.0, ge=0, le=1)  # A sentence with less confidence is withheld.


class ModelSettings(Settings):
    backbone: BackboneSettings = SmolVLMSettings()
    restorer: RestorerSettings = RestorerSettings()
    reader: ReaderSettings = ReaderSettings()
    detector: DetectorSettings = DetectorSettings()
    # With no gate, `matched` leaves a photo to the target encoder if restoring moves the mean pixel less than this.
    clear_below: float = Field(default=0.0, ge=0, le=1)
    confidence: ConfidenceSettings | None = None  # With none, confidence is the decoder's own certainty.

    def shape(self, part: str) -> dict[str, Any]:
        """The settings of "backbone", "restorer", "reader" or "detector" that trained weights depend on."""
        return getattr(self, part).model_dump(mode="json", exclude=self.backbone.IN_USE)


def explain(error: ValidationError) -> str:
    """Each fault with the key that it is at."""
    faults = []
    for fault in error.errors():
        key = ".".join(str(part) for part in fault["loc"] if part not in ("smolvlm", "transformers", "attend-tell"))
        message = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        faults.append(f"{key}: {message}" if key else message)
    return "; ".join(faults)
