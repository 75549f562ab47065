"""What a decoder is asked, and what it answers."""

import re
from dataclasses import dataclass

from raincap.errors import UsageError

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


@dataclass(frozen=True)
class Sentence:
    text: str
    certainty: float | None = None  # the geometric mean of its tokens' probabilities, if the decoder gives them


def tidy(text: str, *, cut_short: bool) -> str:
    """One line. A caption that ran out of tokens goes back to its last whole sentence, or else clause."""
    text = " ".join(text.split())
    if not cut_short:
        return text
    whole = re.match(r'.*[.!?]"?(?= |$)', text) or re.match(r".*(?=[,;] )", text)
    text = whole.group() if whole else re.sub(rf"( ({_DANGLING}))+,?$", "", text)
    return text if re.search(r'[.!?]"?$', text) else text + "."


_DANGLING = "a|an|and|are|as|at|by|for|from|his|her|in|is|its|near|next|of|on|or|that|the|their|to|while|with"
