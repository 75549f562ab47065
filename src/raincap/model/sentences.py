"""What a decoder writes, and how that is cut into whole sentences."""

import re
from dataclasses import dataclass

CANNOT_TELL = "I can't tell."


@dataclass(frozen=True)
class Sentence:
    text: str
    certainty: float | None = None  # the geometric mean of its tokens' probabilities, if the decoder gives them
    probability: float | None = None  # of "yes", if it answers a yes-or-no question
    count: int | None = None  # if it answers "How many?"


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
