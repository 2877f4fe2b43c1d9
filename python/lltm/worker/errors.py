"""What goes wrong, as the replies that say so."""

from __future__ import annotations

import sysconfig
import traceback
from pathlib import Path
from typing import Any

MOST_CHARACTERS = 4000
LIBRARY_FOLDERS = [str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]


class Refused(Exception):
    """A bad file or argument."""


class Unavailable(Exception):
    """Something is not on this machine."""


class Fault(Exception):
    """The user's implementation is wrong. `defect` is a `Defect` of the harness's op/fault.rs."""

    def __init__(self, defect: Any, message: str) -> None:
        super().__init__(message)
        self.defect = defect


def is_users(filename: str) -> bool:
    return filename.endswith(".py") and not filename.startswith(("<", *LIBRARY_FOLDERS))


def origin(error: BaseException, files: list[str]) -> str:
    """The innermost line of the user's, or else the last of `files`."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}" if error.lineno else error.filename
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in files or is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else files[-1]


def describe(error: BaseException, files: list[str]) -> str:
    text = (error.msg if isinstance(error, SyntaxError) else str(error)).strip()
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 4]}\n[...]\n{text[-MOST_CHARACTERS * 3 // 4 :]}"
    return f"{origin(error, files)}: {type(error).__name__}: {text}".removesuffix(": ")
