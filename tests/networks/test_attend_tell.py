import pytest
import torch

from raincap.model.settings import AttendTellSettings
from raincap.networks.attend_tell import AttendTell
from raincap.networks.attention_decoder import AttentionDecoder, beam_search, context_vector, coverage_penalty
from raincap.networks.vocabulary import END, PAD, START, UNKNOWN, Vocabulary

SMALL = {"kind": "attend-tell", "embedding": 8, "attention": 8, "hidden": 12}


def random_decoder(seed, **settings):
    torch.manual_seed(seed)
    decoder = AttentionDecoder(AttendTellSettings(**SMALL, **settings), feature_size=6, words=9)
    for parameter in decoder.parameters():
        torch.nn.init.normal_(parameter, std=0.8)
    return decoder.requires_grad_(False)


def search_one(decoder, features, beam, max_words, length_penalty):
    """Beam search in plain Python, reading each caption again from its start."""
    alive, finished = [(0.0, [START])], []
    for length in range(1, max_words + 1):
        options = []
        for score, words in alive:
            hidden, _ = decoder(features[None], torch.tensor([[words]]))
            for word, log_p in enumerate(decoder.head(hidden[0, 0, -1]).log_softmax(0).tolist()):
                if word not in (PAD, START, UNKNOWN) and (word != END or length > 1):
                    options.append((score + log_p, [*words, word]))
        kept = sorted(options, reverse=True)[: beam - len(finished)]
        finished += [(score / length**length_penalty, words[1:-1]) for score, words in kept if words[-1] == END]
        alive = [option for option in kept if option[1][-1] != END]
    return max(finished)[1] if finished else max(alive)[1][1:]


@pytest.mark.parametrize(("seed", "beam", "length_penalty"), [(0, 1, 0), (1, 3, 0), (2, 5, 0), (3, 3, 1), (4, 8, 0.5)])
def test_batched_beam_search_equals_one_at_a_time(seed, beam, length_penalty):
    decoder = random_decoder(seed, context=5 if seed % 2 else None)
    decoder.head.weight *= 3  # A decoder that is unsure always ends at once.
    features = 2 * torch.randn(8, 4, 6)
    expected = [search_one(decoder, one, beam, 6, length_penalty) for one in features]
    assert len(set(map(tuple, expected))) > 2
    assert beam_search(decoder, features, beam, 6, length_penalty) == expected


def test_the_best_unfinished_caption_is_returned_when_none_ends():
    decoder = random_decoder(0)
    decoder.head.bias[END] = -1000
    features = torch.randn(3, 4, 6)
    found = beam_search(decoder, features, 3, 5)
    assert [len(words) for words in found] == [5, 5, 5]
    assert found == [search_one(decoder, one, 3, 5, 0) for one in features]


def test_eq_2_and_the_doubly_stochastic_penalty():
    values, attention = torch.tensor([[[1.0, 0], [0, 2]]]), torch.tensor([[[0.25, 0.75], [0.25, 0.75]]])
    assert context_vector(values, attention)[0, 0].tolist() == [0.25, 1.5]
    assert coverage_penalty(attention).item() == pytest.approx(((1 - 0.5) ** 2 + (1 - 1.5) ** 2) / 2)


def test_padding_changes_neither_the_states_nor_the_attention():
    decoder, features = random_decoder(0), torch.randn(1, 4, 6)
    hidden, attention = decoder(features, torch.tensor([[[START, 5, PAD, PAD], [START, 6, 7, 8]]]))
    torch.testing.assert_close(hidden[:, :1, :2], decoder(features, torch.tensor([[[START, 5]]]))[0])
    torch.testing.assert_close(attention.sum(-1)[0], torch.tensor([[1.0, 1, 0, 0], [1, 1, 1, 1]]))


def test_a_7_by_7_grid_gives_the_captions_of_the_papers_14_by_14_at_224_pixels(tiny_resnet):
    vocabulary = Vocabulary.of(["a b c d e f g h"], 1)
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    results = []
    for grid in (7, 14):
        torch.manual_seed(0)
        settings = AttendTellSettings(**SMALL, name=str(tiny_resnet), input_size=224, grid=grid, max_words=5)
        backbone = AttendTell(settings, vocabulary)
        features = backbone.encode(images)
        assert features.shape == (2, grid * grid, 32)
        results.append((backbone.caption(features), backbone.decoder(features, torch.tensor([[[START, 4, 5]]] * 2))[0]))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1])


def test_vocabulary():
    vocabulary = Vocabulary.of(["The dog's ball.", "the DOG's toy", "a ball"], min_count=2)
    assert vocabulary.words[4:] == ("'s", "ball", "dog", "the")
    assert vocabulary.encode("The dog's toy!", 5) == [START, 7, 6, 4, UNKNOWN, END, PAD]
    assert vocabulary.encode("the dog the dog", 2) == [START, 7, 6, 7]
    assert vocabulary.decode([7, 6, 4, 5]) == "The dog's ball."
