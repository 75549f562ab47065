"""What raincap is asked about a photo."""

import re
from dataclasses import dataclass
from functools import cached_property

from raincap.errors import UsageError
from raincap.model import prompts
from raincap.model.questions import Question

MAX_PROMPT = 2000  # characters
NOT_UNDERSTOOD = "I don't understand that. Ask a plain question in English about what is in the picture."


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

    @cached_property
    def question(self) -> Question | None:
        """The closed question that it asks, if it asks one."""
        return Question.of(self.prompt) if self.prompt else None

    @property
    def is_yes_or_no(self) -> bool:
        return bool(self.question and self.question.is_yes_or_no and not self.detail)

    def understood(self) -> "Request":
        """A prompt that only asks for a description is a request for the caption, which is what was trained."""
        if self.prompt and prompts.asks_for_description(self.prompt):
            return Request(None, self.detail or prompts.asks_for_detail(self.prompt))
        return self
