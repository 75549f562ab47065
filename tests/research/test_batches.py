import threading
from types import SimpleNamespace

import pytest
import torch

from raincap.errors import ImageError
from raincap.research.training.stage import TrainingBatches


def test_workers_give_the_same_batches_from_a_stage_that_cannot_be_copied_to_a_process():
    def example(index, validation, rng):
        if stage.broken:
            raise ImageError("a.jpg: the file is empty")
        return {"values": torch.tensor([index, rng.random()])}

    stage = SimpleNamespace(schedule=SimpleNamespace(batch=3), count=lambda validation: 7, example=example)
    stage.handle, stage.broken, stage.collate = threading.Lock(), False, torch.utils.data.default_collate
    batches = TrainingBatches(stage, seed=1, process=0, processes=1)
    alone, shared = ([batch["values"].tolist() for batch in batches.of(range(2, 12), count)] for count in (0, 3))
    assert len(alone) == 10 and shared == alone
    stage.broken = True
    with pytest.raises(ImageError, match=r"^a.jpg: the file is empty$"):
        next(batches.of(range(12), 3))
