"""The worker's main loop. It imports PyTorch only once it can say that there is none."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib.util
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import errors
from .errors import Fault, Refused, Unavailable
from .files import UserFile
from .line import Line

if TYPE_CHECKING:
    from .session import Session


def import_pytorch(fallback: str | None) -> None:
    if fallback and not importlib.util.find_spec("torch"):
        sys.path.append(fallback)
        # For the compilers' own processes.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), fallback]))
    found = importlib.util.find_spec("torch")
    if not found or not found.origin:
        raise Unavailable(f"{sys.executable} has no PyTorch; install it, or choose a Python that has it with --python")
    errors.LIBRARY_FOLDERS += [str(Path(found.origin).parent), str(Path(found.origin).parent.with_name("triton"))]
    # Collecting among PyTorch's own objects frees nothing, and takes a tenth of the start.
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


def import_ahead(fallback: str | None) -> None:
    """A failure comes again with the next order, which has an answer to report it in."""
    with contextlib.suppress(Exception):
        import_pytorch(fallback)


def is_out_of_memory(error: BaseException) -> bool:
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    # PyTorch has no type for it on the CPU.
    return isinstance(error, (MemoryError, on_gpu)) or "DefaultCPUAllocator: can't allocate" in str(error)


class Server:
    def __init__(self) -> None:
        self.line = Line()
        self.paths = [sys.executable]
        self.session: Session | None = None

    def load(self, order: dict[str, Any]) -> Any:
        # lltm-bench reads here where a crash or a hang was.
        self.trace = open(order["trace"], "w")  # noqa: SIM115 (it lasts as long as the process)
        faulthandler.enable(self.trace)
        faulthandler.register(signal.SIGUSR1, self.trace)
        paths = {role: order[role]["path"] for role in ("reference", "module") if order[role]}
        self.paths, files = [], {}
        for role, path in paths.items():
            self.paths.append(path)
            if not order["is_exported"]:
                files[role] = UserFile(path, dict(order["values"]))
        import_pytorch(order["fallback_packages"])
        from .builds import guard_builds
        from .exported import ExportedSession
        from .session import Session

        guard_builds()
        self.session = (ExportedSession if order["is_exported"] else Session)(order, files, self.line.note_progress)
        return self.session.load()

    def obey(self, kind: str, fields: dict[str, Any]) -> Any:
        try:
            return {"Done": self.load(fields) if kind == "Load" else getattr(self.session, kind.lower())(**fields)}
        except KeyboardInterrupt:
            raise
        except Refused as refusal:
            return {"Refused": str(refusal)}
        except Unavailable as lack:
            return {"Unavailable": str(lack)}
        except Fault as fault:
            return {"Failed": {"defect": fault.defect, "message": str(fault)}}
        except BaseException as error:  # noqa: BLE001 (the user's code may raise anything, and call sys.exit)
            return self.reply_to(error, is_running=kind not in ("Load", "Fit", "Construct", "Feed"))

    def reply_to(self, error: BaseException, is_running: bool) -> Any:
        message = errors.describe(error, self.paths)
        if isinstance(error, ModuleNotFoundError):
            return {"Unavailable": f"{message} (in {sys.executable}; --python chooses another)"}
        if is_out_of_memory(error):
            return {"Refused": f"{message}\n  Memory ran out; make the sizes smaller, with --set or the shape's flags"}
        if not is_running:
            return {"Refused": message}
        is_fatal = self.session is not None and self.session.device_fault()
        defect = "Launch" if is_fatal else {"Exception": {"origin": errors.origin(error, self.paths)}}
        return {"Failed": {"defect": defect, "message": message}}


def main() -> None:
    # A shell's background job ignores SIGINT, by which lltm-bench lets a build remove its lock.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # An environment that is not activated has its ninja beside its interpreter.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    server = Server()
    with contextlib.suppress(KeyboardInterrupt, ConnectionError):
        for kind, fields in server.line.orders():
            if kind == "Import":
                import_ahead(fields["fallback_packages"])
            else:
                server.line.answer(server.obey(kind, fields))
    os._exit(0)
