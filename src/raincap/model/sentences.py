"""What a decoder is asked, and what it answers."""

import re
from dataclasses import dataclass

from raincap.errors import UsageError
from raincap.facts import THRESHOLD
from raincap.model import prompts

MAX_PROMPT = 2000  # characters


@dataclass(frozen=True)
class Request:
    """The default asks for a caption of one sentence."""

    prompt: str | None = None  # a question about the photo
    detail: bool = False  # a longer description, or a longer answer

    def __post_init__(self) -> None:
        if self.prompt is not None and not self.prompt.strip():
            raise UsageError("The prompt is empty. Leave it out to get a caption.")
        if self.prompt and len(self.prompt) > MAX_PROMPT:
            raise UsageError(f"The prompt has {len(self.prompt):,} characters, and the limit is {MAX_PROMPT:,}.")
        if self.prompt and re.search(r"[\ud800-\udfff]", self.prompt):
            raise UsageError("The prompt is not valid Unicode text.")

    @property
    def question(self) -> str | None:
        """The yes-or-no question that it asks, if it asks one and wants no more than the answer."""
        return prompts.yes_or_no_question(self.prompt) if self.prompt and not self.detail else None

    @property
    def is_yes_or_no(self) -> bool:
        return self.question is not None

    @property
    def tag(self) -> str | None:
        """The tag that answers that question, if one does."""
        return prompts.tag_asked_for(self.question) if self.question else None

    def understood(self) -> "Request":
        """A prompt that only asks for a description is a request for the caption, which is what was trained."""
        if self.prompt and prompts.asks_for_description(self.prompt):
            return Request(None, self.detail or prompts.asks_for_detail(self.prompt))
        return self


@dataclass(frozen=True)
class Sentence:
    text: str
    certainty: float | None = None  # the geometric mean of its tokens' probabilities, if the decoder gives them
    probability: float | None = None  # of "yes", if it answers a yes-or-no question

    @classmethod
    def answer(cls, probability: float) -> "Sentence":
        return cls("Yes." if probability >= THRESHOLD else "No.", max(probability, 1 - probability), probability)


def first_sentence(text: str) -> tuple[str, str]:
    """It, and all that follows it."""
    first = re.split(r"(?<=[.!?])(?= )", text, maxsplit=1)[0]
    return first, text[len(first) :]


def tidy(text: str, *, cut_short: bool) -> str:
    """One line. A caption that ran out of tokens goes back to its last whole sentence, or else clause."""
    text = " ".join(text.split())
    if not cut_short:
        return text
    text = _last_good_stop(text)
    return text if re.search(r'[.!?]"?$', text) else text + "."


def settled(text: str) -> str:
    """The part of a text still being written that `tidy` will keep, however it goes on or is cut short."""
    return _last_good_stop(" ".join(text.split()[:-1])).rstrip(",; ")


def _last_good_stop(text: str) -> str:
    whole = re.match(r'.*[.!?]"?(?= |$)', text) or re.match(r".*(?=[,;] )", text)
    return whole.group() if whole else re.sub(rf"( ({_DANGLING}))+,?$", "", text)


_DANGLING = "a|an|and|are|as|at|by|for|from|his|her|in|is|its|near|next|of|on|or|that|the|their|to|while|with"
