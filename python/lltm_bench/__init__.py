"""The compiled parts of the package. It is apart from `lltm` so that the command starts without importing PyTorch."""

import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
LIBRARY = FOLDER / "liblltm.so"
PROGRAM = FOLDER / "lltm-bench"
BUILD_COMMAND = "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir SOURCE"
HOW_TO_BUILD = f"run `{BUILD_COMMAND}`, where SOURCE is lltm-bench's checkout or git URL"


def require_built_for(torch_version: str) -> None:
    """libtorch's binary interface changes with each release, so another one could crash."""
    record = FOLDER / "pytorch-version"
    if not record.exists():
        raise ImportError(f"{FOLDER} has not been built; {HOW_TO_BUILD}")
    built_for = record.read_text().strip()
    if not re.match(rf"{re.escape(built_for)}(?!\d)", torch_version):
        raise ImportError(
            f"lltm was built for PyTorch {built_for}, and this is PyTorch {torch_version}. "
            f"Either `pip install torch=={built_for}`, or rebuild: {HOW_TO_BUILD}"
        )
