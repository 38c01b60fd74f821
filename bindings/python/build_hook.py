"""Puts the native module and the runtime in the wheel: those in CLOCHE_PACKAGE_FROM, or else newly built."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE = "libcloche_python.so"
OLDEST_GLIBC = 28
STATIC = ["--", "-C", "target-feature=+crt-static", "-C", "relocation-model=static"]


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.system() != "Linux" or platform.machine() != "x86_64":
            raise RuntimeError("cloche runs on x86-64 Linux alone")
        if folder := os.environ.get("CLOCHE_PACKAGE_FROM"):
            parts = {name: Path(folder, name) for name in (MODULE, "cloche", "cloche-agent", "cloche-kernel")}
            parts |= {path.name: path for path in Path(folder).glob("NOTICES")}
            system = f"manylinux_2_{max(OLDEST_GLIBC, _glibc(parts[MODULE]), _glibc(parts['cloche']))}"
        else:
            parts, system = self._compile(), "linux"
        build_data |= {"pure_python": False, "tag": f"cp310-abi3-{system}_x86_64"}
        for name, path in parts.items():
            build_data["force_include"][str(path)] = "cloche/" + (
                "_native.abi3.so" if name == MODULE else f"runtime/{name}"
            )

    def _compile(self) -> dict[str, Path]:
        """The kernel needs more time and tools than an install should: `cloche setup` makes it."""
        if not shutil.which("cargo"):
            raise RuntimeError(
                "cargo is not on PATH; install Rust from https://rustup.rs, or install a wheel"
            )
        for arguments in (
            ["rustc", "--locked", "-p", "cloche-guest", "--bin=cloche-guest", "--profile=guest", *STATIC],
            ["build", "--locked", "--release", "-p", "cloche-cli", "-p", "cloche-python"],
        ):
            subprocess.run(["cargo", *arguments], cwd=self.root, check=True)
        target = Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"))
        built = {name: target / "release" / name for name in (MODULE, "cloche")}
        return built | {"cloche-agent": target / "guest/cloche-guest"}


def _glibc(binary: Path) -> int:
    """The newest version whose symbols it needs, so that the wheel's tag is true."""
    needs = subprocess.run(
        ["readelf", "--version-info", binary], check=True, capture_output=True, text=True
    ).stdout
    return max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs)), default=0)
