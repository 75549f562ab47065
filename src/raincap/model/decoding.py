"""From a photo's features to words, with a SmolVLM on either engine: prompts, captions, answers and descriptions."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from raincap.errors import UsageError
from raincap.model.search import Hypothesis, Language, Limits, search
from raincap.model.sentences import Request, Sentence, settled, tidy
from raincap.model.smolvlm import EMBEDDINGS, SmolVLMFiles
from raincap.system import hub

# The chat template, for one image with no tiles. The image's features, then the prompt, go between the parts.
_TEMPLATE = ("<|im_start|>User:<fake_token_around_image><global-img>", "<fake_token_around_image>")
END = "<end_of_utterance>"
_DETAIL_PROMPT = "Describe this image in a few sentences."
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

    def describe(self, features: np.ndarray, request: Request, on_text: OnText | None = None) -> list[Sentence]:
        """What `request` asks for, for each photo's features [B, L, D]. `on_text` is for a lone photo."""
        end = self.tokens(END)[0]
        if question := request.question:
            return [self.answer(one, [question])[0] for one in features]
        if request.prompt:  # The style was not trained on open questions.
            limits = Limits(1, 2 * _DETAIL_TOKENS if request.detail else _ANSWER_TOKENS, {end})
            return self._write(False, features, request.prompt, "", limits, on_text)
        stops = {end, self.tokens(".")[0]} if self.styled else {end}
        bias = self.fragments if self.styled else None
        limits = Limits(self.model.beam, self.settings.max_tokens, stops, bias=bias, avoid=self.avoided)
        captions = self._write(self.styled, features, self.settings.prompt, self.settings.opening, limits)
        if not request.detail:
            return captions
        # Begun with the caption, a description agrees with it, and does not dwell on what restoring left behind.
        limits = Limits(1, _DETAIL_TOKENS, {end}, min_tokens=16)
        return [
            Sentence(self._write(False, one[None], _DETAIL_PROMPT, each.text, limits, on_text)[0].text, each.certainty)
            for one, each in zip(features, captions, strict=True)
        ]

    def answer(self, features: np.ndarray, questions: Sequence[str]) -> list[Sentence]:
        """Yes or no to each question about one photo's features [L, D], in as few passes as fit."""
        tree, places = self.tree_of(questions, len(features))
        if len(tree.tokens) > _PASS_TOKENS and (half := len(questions) // 2):
            return self.answer(features, questions[:half]) + self.answer(features, questions[half:])
        language = self.language(self.styled and self.settings.answers)
        logits, _ = language(self._around(features[None], tree.tokens), *tree.layout(), places)
        yes, no = self.yes_and_no
        return [Sentence.answer(0.5 + math.tanh((each[yes] - each[no]) / 2) / 2) for each in logits[0]]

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
        on_text: OnText | None = None,
    ) -> list[Sentence]:
        def text_of(hypothesis: Hypothesis) -> str:
            return opening + self.tokenizer.decode(list(hypothesis.tokens))

        def best_of(hypotheses: list[Hypothesis]) -> Sentence:
            best = max(hypotheses, key=lambda each: each.log_p / len(each.tokens) ** self.settings.length_penalty)
            certainty = round(math.exp(best.log_p / len(best.tokens)), 5)  # Its last bits may depend on the batch.
            return Sentence(tidy(text_of(best), cut_short=not best.ended), certainty)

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
