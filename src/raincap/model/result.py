"""What raincap says of one photo."""

from dataclasses import dataclass, field

from raincap.facts import Object

NOTHING_TO_SEE = "Nothing can be made out in this image."


@dataclass(frozen=True)
class Caption:
    text: str
    method: str
    visibility: float | None = None
    """How far one can see, from 0 in dense fog to 1 in clear air. None where that cannot be told, as at night."""
    confidence: float | None = None
    """0 to 1: higher for results that tend to be right. None if the decoder gives no probabilities."""
    blank: bool = False
    """The frame is flat or only noise. `text` then says so, and `confidence` is 0."""
    scene: str = ""
    """The caption with no word of the weather. For an answer, or with no weather reader, the same as `text`."""
    weather: str | None = None
    """One of "rain", "snow", "fog", "dust" or "none". None for a blank frame, or if the model has no weather reader."""
    tags: dict[str, float] = field(default_factory=dict, hash=False)
    """The probability of each weather, "flood", "night", "person", "vehicle" and "animal". Empty with no `weather`."""
    probability: float | None = None
    """Of "yes", if the prompt was a yes-or-no question. It is 0.5 if raincap cannot tell."""
    objects: list[Object] = field(default_factory=list, hash=False)
    """The people, vehicles, boats and animals that raincap believes are there, surest first."""
    guess: str | None = None
    """The decoder's sentence, if it was withheld as doubtful. `text` then says only what is sure."""
    count: int | None = None
    """The answer, if the prompt asked how many there are of something that raincap finds."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "scene", self.scene or self.text)

    def __str__(self) -> str:
        return self.text
