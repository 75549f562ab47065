"""A CPU quota, in the files that the kernel's documentation of cgroups describes, bounds every count of threads."""

import importlib
import os

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from raincap.system import cores, devices

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/f00d\n0::/\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a machine of 64 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_OUR_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def make(groups, files):
        for name, content in {"cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return make


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "125000 50000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/app\n", {"pod/cpu.max": "300000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 3),
        ("0::/system.slice/a:b.service\n", {"system.slice/a:b.service/cpu.max": "400000 100000\n"}, 4),
        (V1, v1("cpu", 300000), 3),  # Docker mounts the container's group at the top.
        (V1, v1("cpu", -1) | v1("cpu/docker/f00d", 200000) | v1("cpu/other", 100000), 2),
        (V1, v1("cpu", -1), 64),
        (V1, {}, 64),
    ],
)
def test_the_least_quota_counts(container, groups, files, expected):
    container(groups, files)
    assert (cores.count_cores(), cores.count_threads()) == (expected, min(expected, 16))


def test_a_system_with_no_control_groups_has_all_its_cores(container):
    assert cores.count_cores() == 64


def test_a_count_that_the_user_asks_for_stands(container, monkeypatch):
    container("0::/\n", {"cpu.max": "200000 100000\n"})
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert cores.count_threads() == 5


def test_numpy_and_torch_keep_to_the_quota(container):
    container("0::/\n", {"cpu.max": "100000 100000\n"})
    before = torch.get_num_threads()
    try:
        with threadpool_limits(2, "blas"):
            torch.set_num_threads(2)
            cores.limit_numpy()
            importlib.reload(devices)
            assert {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"} == {1}
            assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)
