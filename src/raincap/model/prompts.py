"""What a prompt asks for: a description, a closed answer, or a free one."""

import re

_WORD = re.compile(r"[^\W_]+(?:'\w+)?")

# A prompt made of these words alone, with one that asks for a description, says nothing about what to look for.
_ASKS = re.compile(r"\b(descri(be|ption)|caption|summar(y|i[sz]e)|alt|what('?s)?|explain|tell me about)\b")
_LONGER = frozenset(("detail", "detailed", "details", "thoroughly", "paragraph", "sentences"))
_GENERAL = _LONGER | frozenset(
    re.findall(
        r"\S+",
        """a about accurate alt an and answer appears are as be being brief briefly camera can caption clear concise
        concisely content contents could create depict depicted depicts describe description do does everything exactly
        explain few following for frame generate give going happening happens here i image in is it its just keep
        line looking at me of on one only photo photograph pic picture plain please provide provided scene see seen
        sentence short show showing shown shows simple single snapshot summarise summarize summary tell that the
        there this to us view visible what what's whats will words would write you attached 1""",
    )
)

_SAYS_YES_OR_NO = re.compile(
    r"\(?\b((please )?(just |only )?(answer|reply|respond|say)( (only|just|with|in|using|a|one word|either))*\W+)?"
    r"yes\W*(\bor\b|/)\W*no\b(\W+(only|please|answer))*[\"')]*[.:,?!]*",
    re.IGNORECASE,
)
_VERB = r"(is|are|was|were|do|does|did|has|have|had|can|could|will|would|should|might|am)(n'?t)?"
_OPENS = re.compile(
    rf"((please|hey|hi|ok|so|(in|on|from|looking at) (this|the) \w+),? )*({_VERB}|can't|any(one|body)?|no(body| one))\b"
)
_REQUEST = re.compile(r"\b(can|could|would|will|do) you (please )?(?!see|spot|find|make out|notice|detect|think)\w")
_WHETHER = re.compile(r"\b(tell( me| us)?|say|check|know|determine) (if|whether)\b")
_OPEN = re.compile(r"\b(see|think) (what|which|who|where|how)\b|(\band|\bso|,) (what|which|who|where|how|why)\b")
_ASKS_OPENLY = re.compile(
    r"\b(what|which|who|whose|where|when|why|how|describe|list|tell|name|read|write|explain|identify|say|give|provide"
    r"|summari[sz]e|analy[sz]e|caption|count|find|report|transcribe)\b"
)


def asks_for_description(prompt: str) -> bool:
    words = words_of(re.sub(r"alt[ -]text", "alt", prompt, flags=re.IGNORECASE))
    return bool(_ASKS.search(" ".join(words))) and _GENERAL.issuperset(words)


def asks_for_detail(prompt: str) -> bool:
    return not _LONGER.isdisjoint(words_of(prompt))


def asks_openly(prompt: str) -> bool:
    """Whether it is a question or an order that takes an answer in free words."""
    return bool(_ASKS_OPENLY.search(prompt.lower()))


def closed_question(prompt: str) -> str | None:
    """The yes-or-no or either-or question, without any order to answer yes or no. None if it is neither."""
    question, ordered = _SAYS_YES_OR_NO.subn(" ", prompt.replace("’", "'"))
    question = " ".join(question.split()).strip(" ,;:.!?-\"'()")
    plain = question.lower()
    if not question or "?" in question or asks_for_description(question):
        return None
    opens_as_one = _OPENS.match(plain) and not _REQUEST.search(plain) and not _OPEN.search(plain)
    return f"{question}?" if ordered or _WHETHER.search(plain) or opens_as_one else None


def orders_yes_or_no(prompt: str) -> bool:
    return bool(_SAYS_YES_OR_NO.search(prompt))


def words_of(prompt: str) -> list[str]:
    return _WORD.findall(prompt.lower().replace("’", "'"))
