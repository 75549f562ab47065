"""Training, validation and test photos of a captioned set, with none in two of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from raincap.datasets.captions import CaptionedImage
from raincap.errors import DataError


@dataclass(frozen=True)
class Splits:
    train: list[CaptionedImage]
    validation: list[CaptionedImage]
    test: list[CaptionedImage]


def split_set(items: Sequence[CaptionedImage], test_photos: int) -> Splits:
    """Keep the set's own splits, with at most `test_photos` to test on, and make those that it lacks.

    MSCOCO 2014 has no test captions. As in the paper, its validation split then gives `test_photos` to
    testing, as many to validation, and the rest to training. A set with no splits gives a tenth to each.
    """
    train = [item for item in items if item.split not in ("val", "test")]
    validation = [item for item in items if item.split == "val"]
    test = [item for item in items if item.split == "test"]
    if validation and not test:
        count = min(test_photos, len(validation) // (2 if train else 10))
        test, validation, train = (
            validation[:count],
            validation[count : 2 * count],
            train + validation[2 * count :],
        )
    share = min(test_photos, max(1, len(items) // 10))
    if not test:
        test, train = train[:share], train[share:]
    if not validation:
        validation, train = train[:share], train[share:]
    if not train:
        raise DataError(f"The set's {len(items)} photos leave none to train on, after validation and test.")
    return Splits(train, validation, test[:test_photos])
