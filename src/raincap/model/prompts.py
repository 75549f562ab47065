"""What a prompt asks for: a description, a yes or no, or something else."""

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
_OPENS = re.compile(rf"((please|hey|hi|ok|so|(in|on|from|looking at) (this|the) \w+),? )*({_VERB}|any(one|body)?)\b")
_REQUEST = re.compile(r"\b(can|could|would|will|do) you (please )?(?!see|spot|find|make out|notice|detect|think)\w")
_WHETHER = re.compile(r"\b(tell( me| us)?|say|check|know|determine) (if|whether)\b")
_OPEN = re.compile(r"\b(see|think) (what|which|who|where|how)\b|(\band|\bso|,) (what|which|who|where|how|why)\b")
_EITHER_WILL_DO = re.compile(r"\b(there|any\w*|see|show|contain|visible|present|or not|or more)\b")

# A question made of one of these, and of filler, asks for a tag.
_TAG_QUESTIONS = {
    "rain": "rain(ing|y)?",
    "snow": "snowy?",
    "snowing": "snowing|snow falling",
    "fog": "fog(gy)?|misty?",
    "dust": "dust( storm|y)?|sand ?storm",
    "flood": "((road|street|area) )?flood(ed|ing|water)?( (road|street))?",
    "night": "night( ?time)?",
    "person": "person|people|(any|some)(one|body)",
    "vehicle": "vehicles?",
}
_FILLER = re.compile(
    r"\b(is|are|was|it|there|any|an?|the|this|in|at|photo|image|picture|scene|frame|view|sight|visible|present|can|do"
    r"|does|you|see|show|contain|outside|out|here|right|now|currently|today|weather|taken)\b"
)


def asks_for_description(prompt: str) -> bool:
    words = _words(re.sub(r"alt[ -]text", "alt", prompt, flags=re.IGNORECASE))
    return bool(_ASKS.search(" ".join(words))) and _GENERAL.issuperset(words)


def asks_for_detail(prompt: str) -> bool:
    return not _LONGER.isdisjoint(_words(prompt))


def yes_or_no_question(prompt: str) -> str | None:
    """The question, without any order to answer yes or no. None if that is not how it is answered."""
    question, ordered = _SAYS_YES_OR_NO.subn(" ", prompt.replace("’", "'"))
    question = " ".join(question.split()).strip(" ,;:.!?-\"'()")
    plain = question.lower()
    if not question or "?" in question or asks_for_description(question):
        return None
    if not (ordered or _WHETHER.search(plain)):
        alternatives = " or " in plain and not _EITHER_WILL_DO.search(plain)
        if not _OPENS.match(plain) or alternatives or _REQUEST.search(plain) or _OPEN.search(plain):
            return None
    return f"{question}?"


def tag_asked_for(question: str) -> str | None:
    """The tag that answers this question, so that the two never disagree. "snowing" is snow that is falling."""
    rest = " ".join(_FILLER.sub(" ", " ".join(_words(question))).split())
    return next((tag for tag, words in _TAG_QUESTIONS.items() if re.fullmatch(words, rest)), None)


def _words(prompt: str) -> list[str]:
    return _WORD.findall(prompt.lower().replace("’", "'"))
