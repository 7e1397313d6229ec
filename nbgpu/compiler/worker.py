"""The child process that calls NVRTC and nvJitLink. `pool.py` starts it, and sends it jobs.

It is run as a script and uses only the standard library, so that it starts in milliseconds. It calls the libraries
through ctypes, by their paths: `cuda.bindings` would take whichever version matches its own, or is already loaded.
"""

import contextlib
import ctypes
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

PCH_HEAP_BYTES = 640 << 20  # CUB overflows the default, and NVRTC then quietly stays slow.
INPUT_PTX = 2  # nvJitLinkInputType
LONGEST_PATH = 32767

# The library's status, which is 0 for success; its log; the PTX; the cubin; and the lowered name.
Reply: TypeAlias = tuple[int, str, str, bytes, str]

_libraries: dict[str, ctypes.CDLL] = {}


def describe_compiler(paths: list[str]) -> list[int] | str:
    """Returns NVRTC's major and minor version, and then its architectures; or else why it does not load."""
    try:
        nvrtc, (major, minor, count) = _load(paths), (ctypes.c_int() for _ in range(3))
    except OSError as error:
        return str(error)
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    nvrtc.nvrtcGetSupportedArchs(architectures := (ctypes.c_int * count.value)())
    return [major.value, minor.value, *architectures]


def compile_cpp(
    paths: list[str], name: str, text: str, headers: dict[str, str], flags: list[str], expression: str
) -> Reply:
    nvrtc, program, lowered = _load(paths), ctypes.c_void_p(), ctypes.c_char_p()
    contents, names = _strings(headers.values()), _strings(headers)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), _encode(text), _encode(name), len(headers), contents, names)
    try:
        if expression:
            nvrtc.nvrtcAddNameExpression(program, _encode(expression))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), _strings(flags, _encode_flag))
        if expression and not status:
            nvrtc.nvrtcGetLoweredName(program, _encode(expression), ctypes.byref(lowered))
        log, ptx, cubin = (_fetch(nvrtc, f"nvrtcGet{part}", program) for part in ("ProgramLog", "PTX", "CUBIN"))
        return status, _decode(log), _decode(ptx), cubin, _decode(lowered.value or b"")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def link_ptx(paths: list[str], ptx: str, flags: list[str]) -> Reply:
    library, linker, content = _load(paths), ctypes.c_void_p(), _encode(ptx)
    status = (
        library.nvJitLinkCreate(ctypes.byref(linker), len(flags), _strings(flags))
        or library.nvJitLinkAddData(linker, INPUT_PTX, content, ctypes.c_size_t(len(content) + 1), b"module")
        or library.nvJitLinkComplete(linker)
    )
    log = _fetch(library, "nvJitLinkGetErrorLog" if status else "nvJitLinkGetInfoLog", linker)
    cubin = b"" if status else _fetch(library, "nvJitLinkGetLinkedCubin", linker)
    library.nvJitLinkDestroy(ctypes.byref(linker))
    return status, _decode(log), "", cubin, ""


def _load(paths: list[str]) -> ctypes.CDLL:
    """Returns the last library. Those before it are what it needs."""
    for path in paths:
        if path not in _libraries:
            library = _libraries[path] = ctypes.CDLL(path)
            if hasattr(library, "nvrtcSetPCHHeapSize"):
                library.nvrtcSetPCHHeapSize(ctypes.c_size_t(PCH_HEAP_BYTES))
    return _libraries[paths[-1]]


def _fetch(library: ctypes.CDLL, getter: str, handle: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    getattr(library, f"{getter}Size")(handle, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        getattr(library, getter)(handle, content)
    return content.raw[:-1]


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _encode_flag(flag: str) -> bytes:
    """On Windows, NVRTC reads paths in the ANSI code page, which may lack the letters of the user's name."""
    option = next((start for start in ("-I", "--pch-dir=") if flag.startswith(start)), None)
    if sys.platform != "win32" or not option:
        return os.fsencode(flag)
    path, short = flag.removeprefix(option), ctypes.create_unicode_buffer(LONGEST_PATH)
    ctypes.windll.kernel32.GetShortPathNameW(path, short, LONGEST_PATH)
    spellings = [path, short.value or path]
    # A volume need not have short names. The working folder is nbgpu's, which the wheels are usually beside.
    with contextlib.suppress(ValueError):
        spellings.append(os.path.relpath(path))
    for spelling in spellings:
        with contextlib.suppress(UnicodeEncodeError):
            return (option + spelling).encode("mbcs")
    return os.fsencode(flag)


def _strings(texts: Iterable[str], encode: Callable[[str], bytes] = _encode) -> "ctypes.Array[Any]":
    encoded = list(map(encode, texts))
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _decode(content: bytes) -> str:
    return content.decode(errors="replace").replace("\0", "")


def _serve() -> None:
    functions: dict[str, Any] = {item.__name__: item for item in (describe_compiler, compile_cpp, link_ptx)}
    jobs: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                jobs.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # The parent has gone, perhaps in the middle of a job that would never end.

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not mix with the replies.
    threading.Thread(target=listen, daemon=True).start()
    while True:
        name, arguments = jobs.get()
        try:
            reply = functions[name](*arguments)
        except OSError as error:  # A library does not load.
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
