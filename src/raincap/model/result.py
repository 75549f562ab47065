"""What raincap says of one photo."""

from dataclasses import dataclass, field

from raincap.model.sentences import Sentence

NOTHING_TO_SEE = "Nothing can be made out in this image."


@dataclass(frozen=True)
class Caption:
    text: str
    method: str
    visibility: float | None = None
    """The estimated share of the scene's light that reached the camera, 0 to 1. None if no restorer ran."""
    confidence: float | None = None
    """0 to 1: higher for results that tend to be right. None if the decoder gives no probabilities."""
    blank: bool = False
    """The frame is flat or only noise. `text` then says so, and `confidence` is 0."""
    scene: str = ""
    """The caption with no word of the weather. For an answer, or with no weather reader, the same as `text`."""
    weather: str | None = None
    """One of "rain", "snow", "fog", "dust" or "none". None for a blank frame, or if the model has no weather reader."""
    tags: dict[str, float] = field(default_factory=dict, hash=False)
    """The probability of each weather, and of "flood", "night", "person" and "vehicle". Empty if `weather` is None."""
    probability: float | None = None
    """Of "yes", if the prompt was a yes-or-no question. `text` is then Yes. or No."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "scene", self.scene or self.text)

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, sentence: Sentence | None, method: str, visibility: float | None) -> "Caption":
        """With no sentence, the result for a blank frame."""
        if sentence is None:
            return cls(NOTHING_TO_SEE, method, visibility, 0.0, blank=True)
        return cls(sentence.text, method, visibility, sentence.certainty, probability=sentence.probability)
