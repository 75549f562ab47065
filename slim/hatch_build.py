"""Takes the package from the folder above. A symbolic link would do, but Git for Windows checks one out as text."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        top = root if (root / "PKG-INFO").exists() else root.parent  # An sdist has its own copy.
        place = "src/raincap" if self.target_name == "sdist" else "raincap"
        build_data["force_include"][str(top / "src/raincap")] = place
