"""This source is installed under one of two names: `raincap`, or `raincap-slim`, which leaves the large parts out."""

from importlib.metadata import Distribution, distribution, distributions

SLIM_LACKS = ("cv2", "torch", "transformers")


def installed() -> Distribution:
    """Where both are installed, the full one."""
    return next(iter(distributions(name="raincap")), None) or distribution("raincap-slim")


def how_to_install(extra: str | None = None) -> str:
    """What to run to get an extra, or with none, the full install."""
    ours, wanted = installed(), f"[{extra}]" if extra else ""
    if ours.name == "raincap":
        command = f'pip install ".{wanted}"'
    elif extra in ours.metadata.get_all("Provides-Extra", []):
        command = f'pip install "./slim{wanted}"'
    else:  # The two hold the same files, so removing one later would break the other.
        command = f'pip uninstall raincap-slim, and then: pip install ".{wanted}"'
    return f"In raincap's source folder, run: {command}"
