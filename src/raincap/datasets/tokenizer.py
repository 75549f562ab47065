"""Penn Treebank tokens, as the COCO caption scorer makes them: lower case, punctuation dropped.

Text is cut at white space, and each piece is scanned from the left, taking the longest token that any
rule offers. Captions repeat their words, so pieces are cached and nearly all cost one look-up.
"""

import re
import unicodedata
from functools import lru_cache

_LETTER = r"[^\W\d_²³¹¼½¾]"
_ALNUM = r"[^\W_²³¹¼½¾]"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_CLITIC = r"'(?i:[smd]|re|ve|ll)"
_PART = rf"(?:[dDoOlL]'{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_PART}(?:[-_‐‑]{_PART})*"
_SLASH_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_HYPHENATED = r"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z0-9]+))+"
_ABBREVIATIONS = (
    "mr mrs ms dr drs prof sr jr esq rev hon gov pres sen rep gen col maj capt lt sgt det adm "
    "st ste ave blvd rd rt ct mt ft sq bldg inc co corp ltd bros dept univ assn "
    "etc vs cf al est ext tel ph\\.d calif fla tenn penn ind "
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri"
).replace(" ", "|")
# Ordinary words unless capitalised: "a car wash." and "Seattle, Wash."
_CAPITALISED_ABBREVIATIONS = "Ark|Del|Ill|La|Mass|Miss|Ore|Pa|Tex|Wash"

# Group 1 is the token. What follows it is context: it counts toward the length but is not consumed.
# Of two matches of one length, the earlier rule wins.
_RULES = tuple(
    re.compile(rule)
    for rule in (
        r"(?i)(can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|na|ta|me)",
        r"(?i)('t)(?:is|was)",
        rf"({_WORD}){_CLITIC}",
        r"(?i)([a-z]*[a-mo-z])n't",
        rf"({_WORD})",
        rf"({_CLITIC}|(?i:n't))(?![A-Za-z])",
        r"(?i)('n'|'n$|'em|'till?|'cause|'[2-9]0s|'\d\d$)",
        r"(?i)(somethin'|dunkin'|ol'|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|[ldj]')",
        rf"([yY]'){_LETTER}",
        rf"([A-HJ-XZn]'{_LETTER}{{2,}})",
        rf"({_LETTER}+[aeiouyAEIOUY]'[aeiouA-Z]{_LETTER}*)",
        r"([-+]?(?:\d*(?:[.:,]\d+)+|\d+))",
        r"(\d{1,2}[-/]\d{1,2}[-/]\d{2,4}|\d{1,4}-\d{1,4}/\d{1,4})",
        rf"({_COMPOUND})",
        rf"({_HYPHENATED})",
        rf"({_SLASH_PART}(?:/{_SLASH_PART}){{1,2}})",
        r"([A-Z]+(?:[&+][A-Z]+)+|[cC]\+\+|[cCfF]#|[A-Z]+\$|(?i:anti|pro)-)",
        r"([A-Za-z](?:\.[A-Za-z])*\.)",
        r"(?i)((?:nos?|fig|pp)\.)\d",
        rf"((?:(?i:{_ABBREVIATIONS})|{_CAPITALISED_ABBREVIATIONS})\.)",
        rf"((?:{_WORD}|{_COMPOUND}|{_HYPHENATED})\.)[,;:]",
        r"(https?://[^\"<>|()]*[^\"<>|.!?(){},-])",
        r"((?:[a-z]+\.)+(?:com|net|org|edu)/[^\"<>|()]+[^\"<>|.!?(){},-])",
        rf"([A-Za-z0-9][\w.+-]*@[\w-]+(?:\.[\w-]+)*|@[A-Za-z_][A-Za-z_0-9]*|#{_LETTER}+)",
        r"(</?[A-Za-z][\w:.-]*/?>)",
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?![A-Za-z])",
        r"(\.{3,}|-{2,}|[?!]+|\*+|_+|#+|@+|<<|>>|''|``|.)",
    )
)

_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_ENTITY = re.compile("|".join(_ENTITIES))
_PLAIN_FORMS = str.maketrans({"’": "'", "\xad": "", "\u200b": " ", "\ufeff": " "})
_SYMBOL_NAMES = {"£": "#", "€": "$", "¢": "cents", "¼": "1/4", "½": "1/2", "¾": "3/4"}
# The COCO scorer means to drop these too, but looks for them in capitals after lower-casing.
_BRACKET_NAMES = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_PUNCTUATION = re.compile(r"[.?!,:;\"'`‘“”„«»‹›…–—―‐‑]|''|``|\.{3,}|-{1,4}")

_PLAIN_WORD = re.compile(r"(?i)(?!cannot|gonna|wanna|gotta|lemme|gimme)([a-z]+),?", re.ASCII)
_NUMBER_LABELS = frozenset({"no.", "nos.", "fig.", "pp."})
_SENTENCE_STARTS = frozenset({"", "A", "An", "The", "There", "This", "It", "He", "She", "They"})  # "": the end


def tokenize(text: str) -> list[str]:
    """Split a caption into words: "A man's dog can't swim." gives a, man, 's, dog, ca, n't, swim."""
    if not text.isascii():
        text = text.translate(_PLAIN_FORMS)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: _ENTITIES[entity[0]], text)
    pieces = text.split()
    tokens: list[str] = []
    for following, piece in enumerate(pieces, 1):
        if piece[-1] == "." and len(piece) > 1:
            tokens += _split_before(piece, pieces[following] if following < len(pieces) else "")
        else:
            tokens += _split(piece)
    return tokens


def _split_before(piece: str, following: str) -> tuple[str, ...]:
    """Split a piece whose full stop may belong to it ("No. 5", "J. Smith") or end a sentence ("plan B.")."""
    if following[:1].isdigit() and (label := piece.lstrip('"“').lower()) in _NUMBER_LABELS:
        return (label,)
    tokens = _split(piece)
    if following in _SENTENCE_STARTS and tokens and len(tokens[-1]) == 2 and tokens[-1][1] == ".":
        return (*tokens[:-1], tokens[-1][0])
    return tokens


@lru_cache(maxsize=1 << 16)
def _split(piece: str) -> tuple[str, ...]:
    if plain := _PLAIN_WORD.fullmatch(piece):
        return (plain[1].lower(),)
    tokens = []
    start = 0
    while start < len(piece):
        matches = (match for rule in _RULES if (match := rule.match(piece, start)))
        token = max(matches, key=lambda match: match.end())[1]
        start += len(token)
        if not _PUNCTUATION.fullmatch(token) and not _is_unreadable(token):
            tokens.append(_spell(token))
    return tuple(tokens)


def _is_unreadable(token: str) -> bool:
    """Whether the Java tokeniser deletes it: emoji, control characters and their like."""
    return len(token) == 1 and (token > "\uffff" or token == "\ufe0f" or unicodedata.category(token)[0] == "C")


def _spell(token: str) -> str:
    name = _SYMBOL_NAMES.get(token) or _BRACKET_NAMES.get(token)
    return name or token.lower().replace("(", "-lrb-").replace(")", "-rrb-")
