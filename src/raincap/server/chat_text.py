"""Text that camera programs write for large models, and what this small one can do with it."""

import re

from raincap.errors import UsageError

# What a picture does not show. The decoder would answer all the same, with a guess.
_BEYOND_SIGHT = re.compile(
    r"\b(threat(s|ening)?|intent(ions?)?|motives?|suspici(on|ous)|danger(ous)?|risk[sy]?|criminals?|crimes?"
    r"|burglar(s|y|ies)?|intru(ders?|sion)|trespass\w*|strangers?|concerns?|severity|urgency|priority|importance"
    r"|identity|(alert|alarm|security) level)\b",
    re.IGNORECASE,
)
_DESCRIBE = re.compile(r"(please )?(analy[sz]e|describe|summari[sz]e|examine|observe)\b", re.IGNORECASE)
_EVENT = re.compile(r"\b((these|the|of) (images|frames)|sequence|camera feed|video|footage)\b", re.IGNORECASE)

# What LLM Vision puts before its user's words.
_PREAMBLE = re.compile(
    r"The attached images are frames from a [\w ]+\. ?|Your job is to extract data from images\..*options provided: ",
    re.DOTALL,
)
_TITLE_WANTED = re.compile(r"title for (?:this|the following)(?: text)?:\s*(\S.*)", re.IGNORECASE | re.DOTALL)

_TITLE_WORDS = 6
_JOINTS = re.compile(
    "a[st]|across|along|amid|and|behind|beside|by|down|during|from|in|into|near|next|on|over|past|through|towards?"
    "|under|up|while|with"
)
_LOOSE_END = re.compile(rf"( ({_JOINTS.pattern}|an?|the|of|to|is|are))+$")


def beyond_sight(text: str) -> str | None:
    """The first word that asks for something that raincap cannot judge."""
    found = _BEYOND_SIGHT.search(text.replace("_", " "))
    return found[0].lower() if found else None


def understand(text: str | None) -> tuple[str | None, str]:
    """The prompt for the model, which is None for the caption, and the words that go before its answer."""
    text = text or ""
    if preamble := _PREAMBLE.match(text):
        text = text[preamble.end() :]
    unseen = beyond_sight(text)
    if unseen and "json" in text.lower():
        raise UsageError(
            f"The prompt asks for JSON about '{unseen}'. raincap says what is seen, and cannot judge that."
        )
    if _DESCRIBE.match(text) and (unseen or _EVENT.search(text)):
        return None, ""
    if unseen:
        return None, "raincap cannot judge that from a picture. It sees this: "
    return text or None, ""


def reply_without_image(text: str | None) -> str:
    """For LLM Vision's check of the connection, and its request for a title. Neither needs the model."""
    if re.fullmatch(r"hi\W*", text or "", re.IGNORECASE):
        return "Hi. Send a photo, and raincap will say what is in it."
    if wanted := _TITLE_WANTED.search(text or ""):
        return title_of(wanted[1])
    raise UsageError("The messages have no image. Add one as a data URI, in a part's image_url.")


def title_of(caption: str) -> str:
    """Its first few words, up to a place where the sentence can stop."""
    clause = re.split(r"[.,;!?](?:\s|$)", caption, maxsplit=1)[0]
    words = re.sub(r"^(an?|the) ", "", clause, flags=re.IGNORECASE).split()
    if len(words) > _TITLE_WORDS:
        stops = [place for place in range(2, _TITLE_WORDS + 1) if _JOINTS.fullmatch(words[place])]
        words = words[: max(stops, default=_TITLE_WORDS)]
    title = _LOOSE_END.sub("", " ".join(words))
    return title[:1].upper() + title[1:]
