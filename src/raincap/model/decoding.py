"""From a photo's features to words, with a SmolVLM on either engine: prompts, captions, answers and descriptions."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from raincap.errors import UsageError
from raincap.facts import Facts
from raincap.model.grounding import contradicts, unfit_for_scene
from raincap.model.request import Request
from raincap.model.search import Hypothesis, Language, Limits, search
from raincap.model.sentences import Sentence, settled, tidy
from raincap.model.smolvlm import EMBEDDINGS, SmolVLMFiles
from raincap.system import hub

# The chat template, for one image with no tiles. The image's features, then the prompt, go between the parts.
_TEMPLATE = ("<|im_start|>User:<fake_token_around_image><global-img>", "<fake_token_around_image>")
END = "<end_of_utterance>"
_DETAIL_PROMPT = "Describe this image in a few sentences."
_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)
_KNOWN_WORDS = frozenset(Path(__file__).with_name("known_words.txt").read_text(encoding="utf-8").split())
_FRAGMENT_COST = 2.0  # nats
_ANSWER_TOKENS, _DETAIL_TOKENS = 64, 96
_PASS_TOKENS = 512  # of the questions that share a pass, whose memory grows with their square
_PROMPT_TOKENS = 1024  # The longest prompt in English has about half as many.

OnText = Callable[[str], None]  # It is given the text so far, as much of it as is final.


class Tree:
    """Texts that go on from one trunk, packed into one sequence in which each token sees only what leads to it."""

    def __init__(self, trunk: int) -> None:
        self.trunk = list(range(trunk))  # its places
        self.tokens: list[int] = []  # of the branches
        self._paths = [self.trunk]

    def add(self, tokens: Sequence[int], after: list[int] | None = None) -> list[int]:
        """Add a branch to the trunk, or to the path `after`. Gives its own path: the places that lead to its end."""
        start = len(self.trunk) + len(self.tokens)
        self.tokens += tokens
        self._paths.append([*(after or self.trunk), *range(start, start + len(tokens))])
        return self._paths[-1]

    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's position [T], and what it sees [1, T, T]."""
        sees = np.zeros((len(self.trunk) + len(self.tokens),) * 2, bool)
        for path in self._paths:
            sees[np.ix_(path, path)] = True
        sees = np.tril(sees)
        return sees.sum(1) - 1, sees[None]


class Decoder:
    """`language(styled)` gives the language model with its style, or else as it was pretrained."""

    def __init__(self, model: SmolVLMFiles, language: Callable[[bool], Language], *, styled: bool) -> None:
        self.model, self.settings, self.language, self.styled = model, model.settings, language, styled

    def caption(self, features: np.ndarray, facts: Sequence[Facts] = ()) -> list[Sentence]:
        """A sentence about the scene for each photo's features [B, L, D], held to its facts."""
        facts = facts or [Facts({})] * len(features)
        stops = {self.tokens(END)[0], *(self.tokens(".")[:1] if self.styled else ())}
        bias = self.fragments if self.styled else None
        limits = Limits(self.model.beam, self.settings.max_tokens, stops, bias=bias, avoid=self.avoided)
        prompt = self.settings.prompt, self.settings.opening
        return self._write(self.styled, features, *prompt, limits, lambda at, text: unfit_for_scene(text, facts[at]))

    def go_on(
        self, features: np.ndarray, facts: Facts, request: Request, opening: str, on_text: OnText | None = None
    ) -> Sentence:
        """Free words about one photo's features [L, D], after `opening`. The style was not trained on these.

        A bare yes or no is left to `chances`, and no other word may say what is not there.
        """

        def refuses(_: int, text: str) -> bool:
            return bool(not opening and _YES_OR_NO.match(text)) or contradicts(text[len(opening) :], facts)

        longest = (2 * _DETAIL_TOKENS if request.detail else _ANSWER_TOKENS) if request.prompt else _DETAIL_TOKENS
        limits = Limits(1, longest, self.tokens(END), min_tokens=0 if request.prompt else 16)
        return self._write(False, features[None], request.prompt or _DETAIL_PROMPT, opening, limits, refuses, on_text)[
            0
        ]

    def chances(self, features: np.ndarray, questions: Sequence[str]) -> list[float]:
        """Of yes to each question about one photo's features [L, D], in as few passes as fit."""
        tree, places = self.tree_of(questions, len(features))
        if len(tree.tokens) > _PASS_TOKENS and (half := len(questions) // 2):
            return self.chances(features, questions[:half]) + self.chances(features, questions[half:])
        language = self.language(self.styled and self.settings.answers)
        logits, _ = language(self._around(features[None], tree.tokens), *tree.layout(), places)
        yes, no = self.yes_and_no
        return [0.5 + math.tanh((each[yes] - each[no]) / 2) / 2 for each in logits[0]]

    def knows(self, word: str) -> bool:
        """Whether it is English. Other words fall into many small pieces, as do the listed ones from our labels."""
        stem = word.partition("'")[0]
        forms = (stem, stem.removesuffix("s"), stem.capitalize())
        if not _KNOWN_WORDS.isdisjoint((*forms, f"{stem}s")):
            return True
        pieces = min(len(self.tokens(f" {form}", text=True)) for form in forms)
        return word.isascii() and (word.isdigit() or pieces == 1 or (pieces <= 3 and len(stem) >= 3 * pieces))

    def tree_of(self, questions: Sequence[str], features: int) -> tuple[Tree, list[int]]:
        """A tree whose trunk holds so many features, and the place at which each question is answered."""
        tree = Tree(len(self.before) + features)
        return tree, [tree.add(self.asking(question))[-1] for question in questions]

    def _write(
        self,
        styled: bool,
        features: np.ndarray,
        prompt: str,
        opening: str,
        limits: Limits,
        refuses: Callable[[int, str], bool],
        on_text: OnText | None = None,
    ) -> list[Sentence]:
        def text_of(hypothesis: Hypothesis) -> str:
            return opening + self.tokenizer.decode(list(hypothesis.tokens))

        def best_of(hypotheses: list[Hypothesis]) -> Sentence:
            if not hypotheses:
                return Sentence(opening, 0.0)
            best = max(hypotheses, key=lambda each: each.log_p / len(each.tokens) ** self.settings.length_penalty)
            certainty = round(math.exp(best.log_p / len(best.tokens)), 5)  # Its last bits may depend on the batch.
            return Sentence(tidy(text_of(best), cut_short=not best.ended), certainty)

        limits = replace(limits, refuses=lambda at, tokens: refuses(at, text_of(Hypothesis(tokens))))
        on_step = (lambda hypothesis: on_text(settled(text_of(hypothesis)))) if on_text else None
        prompts = self._around(features, self.asking(prompt, opening))
        return [best_of(each) for each in search(self.language(styled), self.embed, prompts, limits, on_step)]

    def _around(self, features: np.ndarray, after: Sequence[int]) -> np.ndarray:
        """[B, T, D]: each photo's features, between the template's first tokens and those given."""
        first, last = (np.tile(self.embed(tokens), (len(features), 1, 1)) for tokens in (self.before, after))
        return np.concatenate([first, features, last], 1)

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return self.model.checkpoint.rows(f"{EMBEDDINGS}.weight", tokens)

    def asking(self, prompt: str, opening: str = "") -> list[int]:
        """The tokens that follow the photo, up to where the model goes on."""
        if len(asked := self.tokens(prompt, text=True)) > _PROMPT_TOKENS:
            raise UsageError(f"The prompt has {len(asked):,} tokens, and the limit is {_PROMPT_TOKENS:,}.")
        turn = self.tokens(_TEMPLATE[1]) + asked + self.tokens(END)
        return turn + self.tokens(f"\nAssistant: {opening}".rstrip(), text=True)

    def tokens(self, string: str, *, text: bool = False) -> list[int]:
        """With `text`, what looks like a mark of the template is only spelled out."""
        self.tokenizer.encode_special_tokens = text
        return self.tokenizer.encode(string, add_special_tokens=False).ids

    @property
    def before(self) -> list[int]:
        return self.tokens(_TEMPLATE[0])

    @property
    def yes_and_no(self) -> list[int]:
        return [self.tokens(word, text=True)[0] for word in (" Yes", " No")]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with hub.checking(self.settings.name):
            return Tokenizer.from_file(str(self.model.folder / "tokenizer.json"))

    @cached_property
    def avoided(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens(f" {phrase.strip()}", text=True)) for phrase in self.settings.avoid if phrase.strip()]

    @cached_property
    def fragments(self) -> np.ndarray:
        """A cost on each token that goes on with a word. Without it, a style now and then writes "aicture"."""
        bias = np.zeros(self.model.checkpoint.shapes[f"{EMBEDDINGS}.weight"][0], np.float32)
        vocabulary = self.tokenizer.get_vocab().items()  # A token that starts a word starts with "Ġ".
        bias[[number for token, number in vocabulary if token.isascii() and token.isalpha()]] = -_FRAGMENT_COST
        return bias
