"""Recipes: TOML files that say what to train, and how."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from raincap.errors import DataError, UsageError
from raincap.model.choices import Speed
from raincap.model.settings import ModelSettings, Settings, TokenShare, explain
from raincap.weather.presets import find_preset

PACKAGED = Path(__file__).parents[2] / "recipes"
Fields = dict[str, str | bool | int | list[str | bool | int]]  # of a caption file: a value for each, or a choice

_GONE_KEYS = {
    "round": "Give each round a recipe and an --output of its own, with `start_from` naming the model before it. "
    "A paused round goes on if that --output is its folder in runs/rounds",
    "stages": "Delete the [train.STAGE] sections that you do not want",
    "only": "Put it in each stage, or each part of a mix, as `where`",
    "average_with": "Delete it, and keep the better of the two models",
    "blend": "Delete it. To stay nearer the start, lower `steps` or `learning_rate`",
}


def _known_weather(name: str) -> str:
    find_preset(name)
    return name


Weather = Annotated[str, AfterValidator(_known_weather)]


ShownAs = Literal["camera", "infrared", "graphic"]


class Schedule(Settings):
    """What the loop needs to know of any stage."""

    steps: PositiveInt = 1000
    batch: PositiveInt = 8  # over all processes together
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    warmup: NonNegativeInt = 0  # steps
    decay: float = Field(default=0.0, ge=0, le=1)  # The rate falls to zero over this last share of the steps.
    weight_decay: NonNegativeFloat = 0.0  # of the weights that Muon trains
    clip: PositiveFloat | None = None  # largest norm of the gradient
    photos: PositiveInt | None = None  # Train on only the first this many.
    validation_photos: PositiveInt = 32  # held out from training
    validate_every: PositiveInt = 500  # steps


class PairSchedule(Schedule):
    where: Fields = Field(default_factory=dict)  # Of a captioned set, only these photos are clean enough to rain on.
    size: int = Field(default=256, ge=16)  # Photos are resized to this square.
    window: int | None = Field(default=None, ge=16)  # A random square of this side is trained on.

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if self.window and self.window > self.size:
            raise ValueError("window is larger than size")
        return self


class RestorationWeights(Settings):
    """The weight of each loss on the restorer's output."""

    layers: NonNegativeFloat = 0.0  # Eq. 7
    log_transmission: NonNegativeFloat = 0.0
    pixels: NonNegativeFloat = 0.0
    structure: NonNegativeFloat = 0.0


class RestorerSchedule(PairSchedule):
    losses: RestorationWeights = RestorationWeights(layers=1.0)
    start_from: str | None = None  # a model, by name or folder, whose restorer is the starting point


class MatchSchedule(PairSchedule):
    losses: RestorationWeights = RestorationWeights()  # beside Eq. 11
    # The encoder sees a window of this side at each of these magnifications in turn.
    magnify: tuple[PositiveInt, ...] = Field(default=(1,), min_length=1)
    # Eq. 11 is applied after this many encoder blocks, each for an equal share of the steps. 0 is the features.
    depths: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)
    restorer_rate: NonNegativeFloat = 1.0  # the restorer's learning rate, as a share of the encoder's
    keep: TokenShare = 1.0  # The source encoder merges its patches into this share.
    # With a weight, the loss on the features' direction takes the place of Eq. 11.
    direction: NonNegativeFloat = 0.0
    squared: bool = False  # Or else the squared error does, which cannot collapse to zero.
    first_stages: int | None = Field(default=None, ge=1, le=4)  # Of a ResNet, only the stem and these stages learn.
    int8: bool = False  # Multiply by the frozen weights in int8, or in half precision on a GPU.
    start_from: str | None = None  # a model, by name or folder, whose source encoder is the starting point


class Part(Settings):
    """Some of a captioned set's photos, and how they are shown."""

    where: Fields = Field(default_factory=dict)  # those whose metadata has these values
    says: str = ""  # and whose captions have this word or phrase
    plain: bool = False  # Only the captions with no colour, or other detail that the search refuses, are learned.
    photos: PositiveInt | None = None  # at most so many of them, drawn at random
    side: int | None = Field(default=None, ge=16)  # Their longer side is resized to this.
    weather: Weather | None = None  # a preset to add. With none, they are shown as they came.
    # After that: as a fixed camera's frame, by day or in infrared. Or, for the reader, a graphic in the photo's place.
    shown_as: ShownAs | None = None
    speed: Speed = "balanced"
    encode: bool = True  # For the reader: without, they are far cheaper, and teach only the weather and night.


class MixSchedule(Schedule):
    # The photos to learn from. Each part is validated on a seventh as many, up to `validation_photos`.
    mix: tuple[Part, ...] = ()


class GateSchedule(MixSchedule):
    """Learns to restore where a photo's added weather is undone by restoring, and nowhere else."""

    mix: tuple[Part, ...] = Field(default=(Part(), Part(weather="mixed")), min_length=1)
    penalty: NonNegativeFloat = 1e-3  # on the squares of the weights
    miss: PositiveFloat = 1.0  # Leaving a photo that restoring would help costs this many needless restorings.


class ReaderSchedule(MixSchedule):
    mix: tuple[Part, ...] = Field(default=(Part(),), min_length=1)
    # On the squares of the weights that read DINOv2's embedding, and of those that read the features.
    look_penalty: NonNegativeFloat = 0.1
    penalty: NonNegativeFloat = 3e-3
    balance: float = Field(default=0.35, ge=0, le=1)  # A rare flag weighs its odds against, to this power.
    # After calibration, the log-odds of any weather, and of night, are lowered by these, so that less is invented.
    caution: dict[Literal["weather", "night"], NonNegativeFloat] = Field(default_factory=dict)


class DetrSchedule(MixSchedule):
    """Adapters on DETR learn to find in a bad picture what the frozen DETR finds in the good one, or what is drawn."""

    mix: tuple[Part, ...] = Field(default=(Part(), Part(weather="paper")), min_length=1)
    rank: PositiveInt = 4
    magnify: float = Field(default=1.4, ge=1, le=4)  # The frozen DETR sees the photo so much larger.


class DetectorSchedule(MixSchedule):
    """Learns a correction to DETR's classes, from boxes and from the labels person, vehicle and animal."""

    mix: tuple[Part, ...] = Field(default=(Part(),), min_length=1)
    penalty: NonNegativeFloat = 3e-3  # on the squares of the weights
    caution: dict[Literal["person", "vehicle", "animal"], float] = Field(default_factory=dict)  # off their log-odds


class StyleSchedule(MixSchedule):
    """Tunes the decoder on `matched`'s features of captioned photos, which are computed once."""

    # A model, by name or folder, whose style is the starting point. With none it is the recipe's; "" starts afresh.
    start_from: str | None = None
    questions: NonNegativeFloat = 0.5  # the weight of the yes-or-no questions, if `backbone.answers` is set
    most_questions: PositiveInt | None = None  # Each step asks only so many of a photo's, which saves time.
    # These two are for a schedule with no mix.
    # Photos are encoded at each of these speeds in turn, so that one decoder serves them all.
    speeds: tuple[Speed, ...] = Field(default=("fast",), min_length=1)
    clear: float = Field(default=0.3, ge=0, le=1)  # the share of the photos that get no weather


class JointSchedule(MixSchedule):
    """Goes on from a model's `matched` and style, on captioned photos."""

    # A model, by name or folder, whose adapters may be of other ranks. "" is this recipe's own match stage.
    start_from: str = "default"
    # Each photo gets its weather at one of these sides, and is encoded with one of these shares of its tokens.
    sizes: tuple[Annotated[int, Field(ge=16)], ...] = Field(default=(256,), min_length=1)
    keep: tuple[TokenShare, ...] = Field(default=(1.0,), min_length=1)
    losses: RestorationWeights = RestorationWeights()
    # The weights of the other losses: on the features, on the clear photo's choice of words, and on the captions.
    direction: NonNegativeFloat = 1.0
    agreement: NonNegativeFloat = 1.0
    questions: NonNegativeFloat = 0.5  # if `backbone.answers` is set
    captions: NonNegativeFloat = 1.0
    clear: float = Field(default=0.3, ge=0, le=1)  # This share of the photos also teach the style their clear features.
    restorer_rate: NonNegativeFloat = 1.0  # the restorer's learning rate, as a share of the adapters'
    frozen_blocks: NonNegativeInt = 0  # The encoder's adapters stay as they are up to this block, which saves time.


class CaptionSchedule(Schedule):
    """A batch counts photos, each with `captions` of its captions."""

    captions: PositiveInt = 5
    dropout: float = Field(default=0.5, ge=0, lt=1)
    coverage: NonNegativeFloat = 1.0  # the weight of the doubly stochastic penalty


class TuneSchedule(CaptionSchedule):
    stages: int = Field(default=3, ge=1, le=4)  # The last this many of the ResNet's stages are tuned.
    encoder_rate: PositiveFloat = 0.25  # as a share of the decoder's learning rate


class TargetSchedule(CaptionSchedule):
    cache_features: bool = True  # Run the frozen encoder once for each photo, and keep the result on disk.
    tune: TuneSchedule | None = None  # then go on with the encoder learning too


class Evaluation(Settings):
    """How `raincap reproduce` measures."""

    weather: Weather = "paper"
    # At most this many. A set that lacks a test split gives them up from its validation split.
    test_photos: PositiveInt = 5000


class Stages(Settings):
    """In the order in which they are trained."""

    target: TargetSchedule | None = None
    restorer: RestorerSchedule | None = None
    match: MatchSchedule | None = None
    source: MatchSchedule | None = None
    detr: DetrSchedule | None = None
    joint: JointSchedule | None = None
    gate: GateSchedule | None = None
    detector: DetectorSchedule | None = None
    style: StyleSchedule | None = None
    reader: ReaderSchedule | None = None


FROM_PAIRS = ("restorer", "match", "source")  # The other stages learn from a captioned set.


class Recipe(ModelSettings):
    format_version: Literal[1] = 1
    seed: NonNegativeInt = 0
    weather: Weather = "paper"
    depth: str = "prior"  # of the rain on pairs and test photos: a folder of depth maps, or a depth model
    store_as: Literal["float32", "float16"] = "float32"
    start_from: str | None = None  # a model, by name or folder, that gives the stages which this recipe lacks
    train: Stages
    evaluate: Evaluation = Evaluation()


def read_recipe(recipe: str | Path, changes: Sequence[str] = (), steps: int | None = None) -> Recipe:
    """Read the packaged recipe of that name, or else the file at that path.

    Each of `changes` is "dotted.key=value". `steps` caps the steps of every stage.
    """
    packaged = {file.stem: file for file in sorted(PACKAGED.glob("*.toml"))}
    path = packaged.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise DataError(f"{path}: no such recipe. Give a TOML file, or one of: {', '.join(packaged)}.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise DataError(f"{path}: not a UTF-8 TOML file: {error}") from error
    for change in changes:
        _apply(change, fields)
    try:
        read = Recipe.model_validate(fields)
    except ValidationError as error:
        unknown = {fault["loc"][-1] for fault in error.errors() if fault["type"] == "extra_forbidden"}
        advice = "".join(f". `{key}` is gone. {what}" for key, what in _GONE_KEYS.items() if key in unknown)
        raise DataError(f"{path}: {explain(error)}{advice}") from error
    return read if steps is None else Recipe.model_validate(_capped(read.model_dump(), steps))


def _apply(change: str, fields: dict[str, Any]) -> None:
    dotted, equals, text = change.partition("=")
    *sections, key = dotted.strip().split(".")
    for section in sections:
        fields = fields.setdefault(section, {})
        if not isinstance(fields, dict):
            raise UsageError(f"--set {change}: '{section}' is a value, not a section.")
    if not equals:
        raise UsageError(f"--set {change}: expected KEY=VALUE.")
    try:
        fields[key] = tomllib.loads(f"value = {text}")["value"]
    except ValueError:  # The shell has taken the quotes off a string.
        fields[key] = text


def _capped(fields: dict[str, Any], steps: int) -> dict[str, Any]:
    capped = {key: _capped(value, steps) if isinstance(value, dict) else value for key, value in fields.items()}
    return capped | {"steps": min(steps, fields["steps"])} if "steps" in capped else capped
