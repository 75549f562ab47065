"""The ONNX engine's int8 layer against float32, and its cache of prepared graphs."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from threadpoolctl import threadpool_limits

from raincap.engines import runtime
from raincap.engines.graph import writing
from raincap.model.smolvlm import PATCH_SITE, SmolVLMFiles

FILES = [".data", ".onnx", ".sum"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return runtime.cache_folder()


def made(seed, inputs=192, outputs=80):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape, np.float32) for shape in ((35, inputs), (outputs, inputs), outputs))


def layer(weight, bias=None, writes=None, name="layer"):
    def write(path):
        with writing(path, int8=True) as graph:
            graph.output(graph.linear(graph.input("rows", ["count", weight.shape[1]]), (weight, bias)))
        (writes if writes is not None else []).append(path)

    session = runtime.prepared(name, write, lambda path: runtime.Session(path, 1))
    return lambda rows: session(rows)[0]


def error(found, expected):
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize(("width", "outputs"), [(7, 80), (48, 80), (192, 1500)])
def test_the_product_is_near_that_of_float32(width, outputs):
    rows, weight, bias = made(width, width, outputs)
    assert error(layer(weight, bias)(rows), rows @ weight.T + bias) < 0.03


def test_one_huge_channel_does_not_drown_the_rest():
    rows, weight, _ = made(0)
    rows[:, 3], weight[:, 3] = 100, 0  # Rounded as it stands, the rest would be wrong by a quarter.
    assert error(layer(weight)(rows), rows @ weight.T) < 0.16


def test_the_largest_values_do_not_overflow():
    """Once rotated, every weight and input of these is at the end of its range, where 16-bit sums would saturate."""
    weight = np.zeros((8, 192), np.float32)
    weight[np.arange(8)[:, None], np.arange(8)[:, None] + np.arange(0, 192, 32)] = 1
    rows = np.concatenate([weight, -weight])
    assert error(layer(weight)(rows), rows @ weight.T) < 0.01


def test_a_row_gets_the_same_bits_whatever_is_beside_it():
    rows, weight, bias = made(1, 576)
    rows[0], rows[7:14] = 0, 1e4 * rows[7:14]
    product = layer(weight, bias)
    alone = np.concatenate([product(row[None]) for row in rows])
    assert np.array_equal(product(rows), alone)
    np.testing.assert_allclose(alone[0], bias)


def test_a_graph_has_the_same_bytes_whatever_the_count_of_threads(tmp_path):
    """At these sizes OpenBLAS gives other last bits for both the adapter's product and the rotation."""
    rng, found = np.random.default_rng(0), set()
    weight, up, down = (rng.standard_normal(shape, np.float32) for shape in ((476, 768), (476, 40), (40, 768)))
    model = SimpleNamespace(checkpoint=SimpleNamespace(linear=lambda _: (weight, None)))
    adapters = {"patches.up.weight": up, "patches.down.weight": down}
    for threads in (1, 2, 3):
        with threadpool_limits(threads, "blas"), writing(tmp_path / "a.onnx", int8=True) as graph:
            adapted = SmolVLMFiles.adapted(model, PATCH_SITE, adapters, 0.6)
            graph.output(graph.linear(graph.input("rows", ["count", 768]), adapted))
        found.add((tmp_path / "a.onnx").read_bytes() + (tmp_path / "a.data").read_bytes())
    assert len(found) == 1


def cut(file):
    file.write_bytes(file.read_bytes()[:9])


def flip_one_bit(file):
    """As a failing disk would, with no change of size or time."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[len(content) // 2] ^= 64
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("damage", [Path.unlink, cut, flip_one_bit])
def test_a_graph_is_made_once_and_again_if_it_is_damaged(cache, suffix, damage):
    (rows, weight, _), writes = made(0), []
    first = layer(weight, None, writes)(rows)
    assert np.array_equal(layer(weight, None, writes)(rows), first) and len(writes) == 1
    damage(writes[0].with_suffix(suffix))
    assert np.array_equal(layer(weight, None, writes)(rows), first) and len(writes) == 2
    assert sorted(file.suffix for file in cache.iterdir()) == FILES


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, caplog):
    (tmp_path / "assets").write_text("not a folder")
    rows, weight, _ = made(0)
    assert error(layer(weight)(rows), rows @ weight.T) < 0.03
    assert "each start is slower" in caplog.text


def test_only_graphs_unused_for_a_month_are_deleted(cache):
    (_, weight, _), writes = made(0), []
    for name in ("old", "used"):
        layer(weight, None, writes, name)
    for file in cache.iterdir():
        os.utime(file, (time.time() - 31 * 24 * 3600,) * 2)
    for name in ("used", "new"):
        layer(weight, None, writes, name)
    assert set(cache.iterdir()) == {path.with_suffix(end) for path in writes[1:] for end in FILES}
