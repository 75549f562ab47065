"""The words that an attend-and-tell decoder knows."""

from collections import Counter
from collections.abc import Iterable, Sequence

from raincap.datasets.tokenizer import tokenize

PAD, START, END, UNKNOWN = range(4)
_MARKS = ("<pad>", "<start>", "<end>", "<unk>")


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        """`words` begins with the four marks, and a word's place in it is its number."""
        self.words = tuple(words)
        self._numbers = {word: number for number, word in enumerate(self.words) if number > UNKNOWN}

    @classmethod
    def of(cls, captions: Iterable[str], min_count: int) -> "Vocabulary":
        counts = Counter(word for caption in captions for word in tokenize(caption))
        return cls([*_MARKS, *sorted(word for word, count in counts.items() if count >= min_count)])

    def encode(self, caption: str, max_words: int) -> list[int]:
        """START, the words and END, padded to `max_words` + 2. A caption that is cut short gets no END."""
        numbers = [START, *(self._numbers.get(word, UNKNOWN) for word in tokenize(caption)), END]
        return (numbers + [PAD] * max_words)[: max_words + 2]

    def decode(self, numbers: Iterable[int]) -> str:
        text = " ".join(self.words[number] for number in numbers).replace(" 's", "'s").replace(" n't", "n't")
        return f"{text[:1].upper()}{text[1:]}."
