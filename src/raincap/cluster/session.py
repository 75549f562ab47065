"""Joining a Ray cluster, or starting one that talks to nothing outside this machine."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from raincap.errors import RaincapError, UsageError, import_extra
from raincap.system.cores import count_cores

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
# Despite its name, this works on Linux too. Without it Ray finds its own address by opening a socket to a public
# DNS server, and listens on every interface, even when it is told to use 127.0.0.1.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_ray(address: str) -> None:
    """Refuse, before anything is written, a `--ray` that cannot work."""
    if not re.fullmatch(r"local|auto|[^\s/]+:\d+", address):
        raise UsageError(f"--ray takes local, auto or HOST:PORT, not '{address}'")
    if find_spec("ray") is None:
        import_extra("ray", "ray", "--ray")


@contextmanager
def connected(address: str, workers: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, ready for use. A connection that this process already has is used and left open."""
    with patch.dict(os.environ, _NO_REPORTS | (_LOOPBACK if address == "local" else {})):
        ray = import_extra("ray", "ray", "--ray")
        if ray.is_initialized():
            yield ray
            return
        try:
            _start(ray, address, workers)
            yield ray
        finally:
            ray.shutdown()


def _start(ray: Any, address: str, workers: int | None) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}  # Workers must not print among the results.
    try:
        if address != "local":
            ray.init(address, **quiet)
            return
        # Ray 2.61 has no setting for these two. It always starts an API server, which nothing here needs, and whose
        # `UsageStatsHead.run` queries cloud metadata addresses before it looks at whether reports are off.
        # And it reads _LOOPBACK only on import. Should Ray rename either, this fails rather than goes on.
        with (
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            cores = max(workers or 1, count_cores())
            # Where Ray finds a TPU, it asks a metadata server about it.
            ray.init("local", num_cpus=cores, resources={"TPU": 0}, include_dashboard=False, **quiet)
    except Exception as error:  # Ray raises many types, some of them bare.
        raise RaincapError(f"cannot {'start' if address == 'local' else 'reach'} Ray ({address}): {error}") from error
