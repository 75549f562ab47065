"""GPUs that fail, played on the CPU with the errors that PyTorch raises for them."""

import pytest
import torch
from torch.nn import functional as F

from raincap.errors import ModelError, RaincapError
from raincap.networks.llama import attend_in_groups
from raincap.system import hub
from raincap.system.devices import find_device

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize("works", [True, False])
def test_a_gpu_is_used_only_if_it_can_compute(works, monkeypatch, caplog):
    def ones(*shape, device):
        if not works:
            raise RuntimeError(f"{NO_KERNEL}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        return torch.full(shape, 1.0)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    assert find_device("auto").type == ("cuda" if works else "cpu")
    assert (NO_KERNEL in caplog.text) != works
    if not works:
        with pytest.raises(RaincapError, match=r"cannot use cuda:0 .*no kernel image.*--device cpu"):
            find_device("cuda:0")


@pytest.mark.parametrize(
    "error, said",
    [
        (RuntimeError(NO_KERNEL), "GPU failed.*no kernel image"),
        (TypeError("BFloat16 is not supported on MPS"), "GPU failed"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."), "not enough memory.*--device cpu"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"), "not enough memory"),
        (MemoryError(), "not enough memory"),
        (OSError("No such file: /models/CUDA/model.safetensors"), "Cannot read.*Delete"),
        (RuntimeError("shape '[3, 2]' is invalid for input of size 5"), "Cannot read.*Delete"),
    ],
)
def test_only_damage_is_blamed_on_the_files(error, said):
    with pytest.raises(RaincapError, match=said) as raised, hub.checking("some/model"):
        raise error
    assert ("Delete" in str(raised.value)) == isinstance(raised.value, ModelError) == ("Delete" in said)


def test_grouped_attention_on_mps_does_not_depend_on_enable_gqa(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(2, heads, 5, 8, generator=generator) for heads in (9, 3, 3))
    mask, attend = torch.ones(5, 5).tril().bool(), F.scaled_dot_product_attention
    expected = attend(query, key, value, mask, enable_gqa=True)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *tensors, enable_gqa: attend(*tensors))
    torch.testing.assert_close(attend_in_groups(query, key, value, mask), expected)
