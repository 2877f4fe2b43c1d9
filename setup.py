"""Builds the library and the program with cargo, against the environment's PyTorch, and puts them in the wheel."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "scripts"))
import toolchain

# The release of tch that binds each release of PyTorch.
TCH_VERSIONS = {"2.11": "0.24.0", "2.13": "0.26.0", "2.15": "0.27.0", "2.16": "0.28.0"}
CRATE = ("Cargo.toml", "Cargo.lock", "build.rs", "benches", "crates", "kernels", "python", "src", "tests")
# setuptools before 70.1, which Python 3.10 and 3.11 put in a new environment, cannot write a wheel without it.
WHEEL = toolchain.Component("wheel", "0.1 MB, 0.3 MB on disk", ("wheel==0.43.0",))


def release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def find_own_torch() -> Path | None:
    """The package of the environment that is being installed into."""
    if (module := importlib.util.find_spec("torch")) and module.origin:
        return Path(module.origin).parent
    # pip isolates a build by these variables. Building for another PyTorch would then replace the user's.
    unisolated = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    probe = "import importlib.util as u; print(u.find_spec('torch').origin)"
    found = subprocess.run([sys.executable, "-c", probe], env=unisolated, capture_output=True, text=True, check=False)
    return Path(found.stdout.strip()).parent if found.returncode == 0 else None


TORCH = find_own_torch()
TORCH_VERSION = toolchain.TORCH_VERSION
if TORCH:
    TORCH_VERSION = runpy.run_path(str(TORCH / "version.py"))["__version__"].partition("+")[0]


def find_libtorch() -> Path:
    """The folder with lib/ and include/. Conda's package only links to it."""
    package = TORCH or toolchain.install(toolchain.TORCH) / "torch"
    return (package / "lib/libc10.so").resolve().parents[1]


def crate_for_this_pytorch(target: Path) -> Path:
    """Another release of tch changes the lock file, so that build works in a copy."""
    if release(TORCH_VERSION) == release(toolchain.TORCH_VERSION):
        return ROOT
    copy = target / "crate"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=lambda folder, names: set(names) - set(CRATE) if folder == str(ROOT) else ())
    update = ["cargo", "update", "--package=tch", f"--precise={TCH_VERSIONS[release(TORCH_VERSION)]}"]
    subprocess.run(update, cwd=copy, check=True)
    return copy


def cargo_environment(libtorch: Path, target: Path) -> dict[str, str]:
    # Compilers would otherwise put these folders in the messages of assertions.
    aliases = {
        Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"): "cargo",
        target: "target",
    }
    rust_flags = [f"--remap-path-prefix={folder}={alias}" for folder, alias in aliases.items()]
    c_aliases = {ROOT: ".", **aliases, libtorch: "torch"}
    c_flags = shlex.join(f"-ffile-prefix-map={folder}={alias}" for folder, alias in c_aliases.items())
    return {
        **os.environ,
        **{name: f"{os.environ.get(name, '')} {c_flags}" for name in ("CFLAGS", "CXXFLAGS")},
        "CC_SHELL_ESCAPED_FLAGS": "1",
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(os.environ.get("RUSTFLAGS", "").split() + rust_flags),
        "CARGO_PROFILE_RELEASE_INCREMENTAL": "false",
        "CARGO_PROFILE_RELEASE_STRIP": "true",
        "CARGO_TARGET_DIR": str(target),
        "LIBTORCH": str(libtorch),
        "LIBTORCH_BYPASS_VERSION_CHECK": "1",
        "LLTM_FOR_WHEEL": "1",
    }


class BuildWithCargo(build_ext):
    def run(self) -> None:
        if not shutil.which("cargo"):
            sys.exit("lltm-bench is built with Rust 1.95 or newer, and cargo is not on the PATH")
        libtorch = find_libtorch()
        # Its flags differ from those of other builds, which would have to start over if it shared their folder.
        target = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve() / "wheel"
        build = [sys.executable, toolchain.__file__, "cargo", "build", "--release", "--locked", "--package=lltm-bench"]
        if subprocess.call(build, cwd=crate_for_this_pytorch(target), env=cargo_environment(libtorch, target)) != 0:
            sys.exit("cargo could not build lltm-bench; the cause is above")
        package = (ROOT / "python" if self.inplace else Path(self.build_lib)) / "lltm_bench"
        package.mkdir(parents=True, exist_ok=True)
        for name in ("liblltm.so", "lltm-bench"):
            shutil.copy(target / "release" / name, package)
        (package / "pytorch-version").write_text(f"{toolchain.libtorch_version(libtorch)}\n")


def wheel_command() -> type:
    home = "setuptools.command.bdist_wheel"
    if not importlib.util.find_spec(home):
        sys.path.insert(0, str(toolchain.install(WHEEL)))
        home = "wheel.bdist_wheel"

    class ForAnyPython(importlib.import_module(home).bdist_wheel):  # type: ignore[misc]
        """Nothing in the wheel links to Python."""

        def get_tag(self) -> tuple[str, str, str]:
            _, _, platform = super().get_tag()
            return "py3", "none", platform

    return ForAnyPython


if release(TORCH_VERSION) not in TCH_VERSIONS:
    sys.exit(
        f"this is PyTorch {TORCH_VERSION}, and lltm-bench can be built for {', '.join(TCH_VERSIONS)}, which the tch "
        "crate binds. Install one of those, or only lltm-emulate"
    )

setup(
    version=re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(encoding="utf-8"), re.MULTILINE)[0],
    install_requires=[f"torch=={TORCH_VERSION}"],
    extras_require={"nvcc": list(toolchain.NVCC.packages), "ninja": list(toolchain.NINJA.packages)},
    ext_modules=[Extension("lltm_bench.liblltm", sources=[])],
    cmdclass={"build_ext": BuildWithCargo, "bdist_wheel": wheel_command()},
)
