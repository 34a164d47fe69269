"""Loading compiled loops, from a cache on disk that is filled once on each machine.

numba's own cache needs numba to read it, which takes a third of a second in every process. So a
loop is kept as a plain object file, and llvmlite alone loads it, in a tenth of that time.
"""

import ctypes
import fcntl
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash

from ray_reshard.kernels.loops import Loop

_HERE = Path(__file__).parent
_FOLDER = "ray-reshard-kernels"
_CHECKSUM_BYTES = 16
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)
_lock = threading.Lock()
_loaded: dict[str, Callable[[bytes], float]] = {}


def load(description: str, build: Callable[[], Loop], kinds: str) -> Callable[[bytes], float]:
    """Return a loop as a function of its packed arguments. `description` tells it from others."""
    with _lock:
        name = "loop_" + xxhash.xxh3_128_hexdigest(f"{_edition()}{description}{kinds}".encode())
        if name not in _loaded:
            code, engine = _cached(name) or _compiled(name, build(), kinds), _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = _FUNCTION(engine.get_function_address(name))
        return _loaded[name]


def _compiled(name: str, loop: Loop, kinds: str) -> bytes:
    """Workers that start together take turns, and all but the first find the file."""
    with ExitStack() as stack:
        folder = _locked_folder(stack)
        if code := _cached(name):
            return code
        from ray_reshard.kernels.compiler import object_file

        code = object_file(loop, kinds, name, _machine())
        if folder:
            with suppress(OSError):  # A full disk only means compiling again next time.
                (folder / name).write_bytes(xxhash.xxh3_128_digest(code) + code)
        return code


def _cached(name: str) -> bytes | None:
    """A file that is damaged, or is still being written, fails its checksum."""
    for folder in _folders():
        with suppress(OSError):
            data = (folder / name).read_bytes()
            checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(code):
                return code
    return None


def _locked_folder(stack: ExitStack) -> Path | None:
    """Return the first folder that we may write to, locked until the stack closes."""
    for folder in _folders(making=True):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("w"))
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            return folder
    return None


def _folders(*, making: bool = False) -> Iterator[Path]:
    """Yield the places that numba itself would use, and last one among the temporary files."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, _FOLDER)
        return
    yield _HERE / "__pycache__" / _FOLDER
    if (users := Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))).root:
        yield users / _FOLDER
    with suppress(OSError):
        own = Path(tempfile.gettempdir(), f"{_FOLDER}-{os.getuid()}")
        if making:
            own.mkdir(mode=0o700, exist_ok=True)
        # Anyone can make a folder there, and we run what it holds.
        found = own.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o22:
            yield own


@cache
def _edition() -> str:
    """Hash all else that machine code depends on. A loop calls helpers in other files."""
    digest = xxhash.xxh3_128(repr((llvmlite.__version__, _processor())).encode())
    for file in sorted(_HERE.glob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def _processor() -> tuple[str, str, str]:
    """Return its triple, name and features. numba's variables choose another, as for numba."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = ""
        with suppress(RuntimeError):  # LLVM cannot tell them on every system.
            features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    """It owns the memory of all loops, and so lives as long as the process."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
