"""Hatch's hook, which compiles the native kernels as the package is built."""

import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FOLDER = "squnitary/_compiler/native"


class KernelsHook(BuildHookInterface):
    @property
    def _kernels(self) -> SimpleNamespace:
        """build.py, which cannot be imported before its package is installed."""
        return SimpleNamespace(**runpy.run_path(f"{self.root}/{_FOLDER}/build.py"))

    def dependencies(self) -> list[str]:
        """A compiler from PyPI, on a machine that has none that works."""
        return [] if self._kernels.system_compiler() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = self._kernels
        self._scratch = tempfile.TemporaryDirectory()
        try:
            if version == "editable":  # a checkout runs on this CPU alone
                kernels.build(kernels.FOLDER)
                return
            libraries = kernels.build(Path(self._scratch.name), kernels.vector_sizes())
        except RuntimeError as error:
            self.app.display_warning(f"squnitary is built without its native kernels. {error}")
            return
        build_data["force_include"] |= {str(path): f"{_FOLDER}/{path.name}" for path in libraries}
        # The kernels use nothing of Python, so one wheel serves all its versions.
        build_data["tag"] = f"py3-none-{kernels.platform_tag()}"
        build_data["pure_python"] = False
