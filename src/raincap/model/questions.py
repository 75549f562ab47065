"""Closed questions: yes or no, this or that, and how many.

The decoder ignores "no" and "not", and says yes to a choice. So a question is taken apart here into plain claims,
each of which is weighed by the facts where they can tell, and else by the decoder.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from raincap.facts import OBJECTS, THINGS, THRESHOLD, WORDS, Facts, named_in
from raincap.model import prompts
from raincap.model.grounding import NUMBERS
from raincap.model.sentences import CANNOT_TELL, Sentence

UNKNOWN = 0.5  # the chance of a claim that cannot be told
_SURE_ENOUGH = 0.7  # Nearer to even, the decoder's answers are little better than a coin's.
_CLEAR_LEAD = 0.3  # of one choice over the next

# A question made of one of these, and of filler, asks for a fact.
_FACTS = {
    "rain": "rain(ing|y)?",
    "snow": "snowy?",
    "snowing": "snowing|snow falling",
    "fog": "fog(gy)?|misty?",
    "dust": "dust( storm|y)?|sand ?storm",
    "flood": "((road|street|area) )?flood(ed|ing|water)?( (road|street))?",
    "night": "night( ?time)?|dark",
    "person": "persons?|people|humans?|(any|some) ?(one|body)",
    "bus": "bus(es)?",
    "anything": "person vehicle or animal",
    **{name: f"{name}s?" for name in ("vehicle", "animal", "bicycle", "car", "motorcycle", "truck", "boat")},
}
# And one made of these denies another question.
_OPPOSITES = {
    "Is it night?": "day( ?time|light)?",
    "Is there a person, vehicle or animal?": "((road|street|yard|drive(way)?|garden|field|path) )?(empty|deserted)",
}
_FILLER = re.compile(
    r"\b(is|are|was|it|it's|there|any|an?|the|this|in|at|during|photo|image|picture|scene|frame|view|sight|visible"
    r"|present|can|be|seen|do|does|you|see|show|contain|outside|out|here|around|right|now|currently|today|weather|taken"
    r"|tell|me|if|whether|please)\b"
)
_COUNT = re.compile(r"\b(how many|(what is |what's )?(the )?number of|(can you )?count)\b")

# What no picture shows, and states that no general model can tell apart. A camera can be taught those.
_UNSEEN = re.compile(
    r"^(should|will|would|won't|might|am|(can|could|do|did) (i|we))\b|\d"
    r"|\b(un)?(safe|dangerous|suspicious|legal|allowed|stolen|false|untrue|wrong|true|cold|warm|windy|tomorrow|yesterday"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day)\b"
    r"|\b(open|closed|shut|ajar|(un)?locked|(turned|switched) o(n|ff)|moving|parked|stopped|working|broken"
    r"|approaching|leaving|arriving|my|our)\b(?! (field|road|water|sea|sky|space|country|area|land|ground))"
    r"|\b(on|off|up|down|full|lit|running|un\w+ed)\?"
)
_ABSENT = re.compile(
    r"^(?:is|are) (?:(?:the|this|it)\b[\w ]*?) (?:(?:free|clear|empty|devoid) (?:of|from)|without) (?P<what>.+)\?"
    r"|^(?:is|are) (?:the|all|all the) (?P<who>\w+) (?:gone|absent|missing|away)\?"
)
_NEGATION = re.compile(r"\b(no ?(one|body)|nothing|none|no|not|never|neither|without|zero|\w+n't|\w+-free)\b")
_POSITIVES = {"nobody": "anyone", "no one": "anyone", "noone": "anyone", "nothing": "anything", "none": "any"}
_POSITIVES |= {"no": "any", "zero": "any", "neither": "", "not": ""}
# The beginnings after which a negation denies the whole question. "Is there a car with no driver?" is not one.
_BEFORE_NO = re.compile(r"(\w+( (there|you see|it|this|(the|this) \w+( (show|contain|have))?))?( really| still)? )?")
_BEFORE_NOT = re.compile(r"\w+ (there|it|you|he|she|they|this|(the|this) (\w+ ){0,1}\w+) ")
_EITHER_WILL_DO = re.compile(r"^((is|are) there|(can|do) you see)\b|\b(any\w*|visible|present|or (more|less|fewer))\b")
_ARTICLES = ("a", "an", "the")
_STARTS_CHOICE = re.compile(r"an?|the|in|on|at|by|under|during|\w+ing")


@dataclass(frozen=True)
class Claim:
    question: str  # with no negation and no choice
    denied: bool = False
    unknowable: bool = False

    @classmethod
    def of(cls, question: str) -> "Claim":
        # "Isn't it raining?" is answered as "Is it raining?" is.
        plain = re.sub(r"^(\w+?)n'?t\b", lambda verb: {"ca": "can"}.get(verb[1], verb[1]), question.lower())
        plain = re.sub(r",? or not\b", "", plain).replace(" nor ", " or ")
        if absent := _ABSENT.match(plain):
            inner = cls.of(f"Is there any {absent['what'] or absent['who']}?")
            return cls(inner.question, not inner.denied, inner.unknowable)
        denied = False
        if negation := _NEGATION.search(plain):
            before, word, after = plain[: negation.start()], negation[0], plain[negation.end() :]
            if denied := word in _POSITIVES and bool((_BEFORE_NOT if word == "not" else _BEFORE_NO).fullmatch(before)):
                plain = " ".join(f"{before}{_POSITIVES[word]}{after}".split())
        if opposite := _fact_in(plain, _OPPOSITES):
            return cls(opposite, not denied)
        asked = question if plain == question.lower() else plain.capitalize()
        return cls(asked, denied, bool(_NEGATION.search(plain) or (_UNSEEN.search(plain) and not _fact_in(plain))))

    def by_facts(self, facts: Facts) -> float | None:
        """The chance of the question's yes, if the decoder is not needed."""
        fact = _fact_in(self.question)
        if self.unknowable:
            return UNKNOWN
        if fact == "anything" and facts.findings:
            return max(facts.tags[tag] for tag in THINGS)
        return facts.chance_of(fact) if fact else None

    def by_decoder(self, chance: float, facts: Facts) -> float:
        """Nothing is true of a person, vehicle or animal that is not there."""
        sides = [named_in(side) & set(THINGS) for side in self.question.split(" or ")]
        if facts.findings and all(sides) and not any(all(map(facts.holds, side)) for side in sides):
            return min(chance, max(min(facts.tags[tag] for tag in side) for side in sides))
        return chance if max(chance, 1 - chance) >= _SURE_ENOUGH else UNKNOWN


@dataclass(frozen=True)
class Question:
    claims: Sequence[Claim] = ()
    choices: Sequence[str] = ()  # a word for each claim, if one is to be chosen
    counted: str | None = None  # the words for what is to be counted

    @classmethod
    def of(cls, prompt: str) -> "Question | None":
        """None if the prompt is no closed question."""
        plain = " ".join(prompts.words_of(prompt))
        if _COUNT.match(plain.removeprefix("please ")) and prompt.strip(" ?").count("?") == 0:
            return cls(counted=_COUNT.sub("", plain, 1))
        if not (question := prompts.closed_question(prompt)):
            return None
        stem, choices = _choices_in(question)
        if not choices:
            return cls([Claim.of(question)])
        claims = [Claim.of(f"{stem} {choice}?") for choice in choices]
        return cls(claims, () if prompts.orders_yes_or_no(prompt) else choices)

    @property
    def is_yes_or_no(self) -> bool:
        return bool(self.claims) and not self.choices

    def for_decoder(self, facts: Facts) -> list[str]:
        return [claim.question for claim in self.claims if claim.by_facts(facts) is None]

    def answer(self, facts: Facts, decoder: Callable[[str], float]) -> Sentence:
        """`decoder` gives the chance of yes to each of `for_decoder`."""
        if self.counted is not None:
            return _count(self.counted, facts)
        chances = []
        for claim in self.claims:
            chance = claim.by_facts(facts)
            chance = claim.by_decoder(decoder(claim.question), facts) if chance is None else chance
            chances.append(1 - chance if claim.denied else chance)
        if self.choices:
            return _choose(self.choices, chances)
        chance = max(chances)
        text = CANNOT_TELL if chance == UNKNOWN else "Yes." if chance > THRESHOLD else "No."
        return Sentence(text, max(chance, 1 - chance), chance)


def _fact_in(question: str, table: Mapping[str, str] = _FACTS) -> str | None:
    rest = " ".join(_FILLER.sub(" ", " ".join(prompts.words_of(question))).split())
    return next((fact for fact, words in table.items() if re.fullmatch(words, rest)), None)


def _choices_in(question: str) -> tuple[str, list[str]]:
    """Of "Is the car red, white or blue?": "Is the car", and the three colours."""
    head, found, last = re.sub(r",? or not\b", "", question.rstrip("?")).rpartition(" or ")
    if not found or _EITHER_WILL_DO.search(question.lower()):
        return "", []
    first, *middle = re.split(r", | or ", re.sub(r"^(in|on) (this|the) \w+, ", "", head.rstrip(","), flags=re.I))
    words, opening = first.split(), last.split()[0].lower()
    if re.fullmatch("is|are|does|do", opening):  # Two whole questions.
        return "", [first, *middle, last]
    alike = [at for at, word in enumerate(words) if at > 1 and word == opening]
    starts = [at for at, word in enumerate(words) if at > 1 and _STARTS_CHOICE.fullmatch(word)]
    if opening.endswith("ing"):
        starts = [at for at in starts if words[at].endswith("ing")]
    elif not _STARTS_CHOICE.fullmatch(opening):
        starts = []
    elif opening not in _ARTICLES:
        starts = [at for at in starts if words[at] not in _ARTICLES]
    start = (alike or starts or [len(words) - 1])[-1]
    return " ".join(words[:start]), [" ".join(words[start:]), *middle, last]


def _choose(choices: Sequence[str], chances: Sequence[float]) -> Sentence:
    (best, choice), (second, _), *_ = sorted(zip(chances, choices, strict=True), reverse=True)
    if best > THRESHOLD and best - second >= _CLEAR_LEAD:
        said = re.sub(r"^(is|are) (it|there|this|the \w+) ", r"\2 \1 ", choice.lower())
        return Sentence(f"{said[0].upper()}{said[1:]}.", best * (1 - second))
    if best < 1 - _SURE_ENOUGH:
        return Sentence("Neither." if len(choices) == 2 else "None of those.", 1 - best)
    return Sentence(CANNOT_TELL, 0.0)


def _count(words: str, facts: Facts) -> Sentence:
    """Only whole kinds are counted, not "men" or "red cars"; but of a kind that is absent there are none."""
    fact, findings = _fact_in(words), facts.findings
    kinds = {kind for kind in THINGS if WORDS[kind].search(words)}
    if findings and fact in (*OBJECTS, "vehicle"):
        count, candidates = len(findings.of(fact)), findings.of(fact, 0)
    elif findings and kinds and not any(map(facts.holds, kinds)):
        count, candidates = 0, [each for kind in kinds for each in findings.of(kind, 0)]
    else:
        return Sentence(CANNOT_TELL, 0.0)
    sureness = min((max(each["score"], 1 - each["score"]) for each in candidates), default=1.0)
    number = "none" if not count else NUMBERS[count] if count < len(NUMBERS) else f"about {count}"
    return Sentence(f"{number.capitalize()}.", sureness, count=count)
