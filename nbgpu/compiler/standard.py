"""Stand-ins for the standard headers, of which NVRTC has none."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbgpu.compiler.toolkit import toolkit

# The prelude already holds what device code can use from these.
C_HEADERS = (
    *("assert", "ctype", "errno", "fenv", "float", "inttypes", "limits", "locale", "math", "signal"),
    *("stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "time"),
)
# Programs include these for the sake of their host code. What they declare cannot run on a GPU.
UNUSED_HEADERS = (
    *("algorithm", "chrono", "condition_variable", "deque", "exception", "filesystem", "format", "future", "iomanip"),
    *("list", "map", "memory", "mutex", "queue", "random", "regex", "set", "stack", "stdexcept", "string"),
    *("string_view", "thread", "typeinfo", "unordered_map", "unordered_set", "vector"),
    *("fstream", "iosfwd", "iostream", "istream", "ostream", "sstream"),
    *("fcntl.h", "getopt.h", "pthread.h", "strings.h", "sys/stat.h", "sys/time.h", "sys/types.h", "unistd.h"),
    *("features.h", "cuda_profiler_api.h", "device_functions.h", "device_launch_parameters.h"),
)
BUILT_IN_HEADERS = ("initializer_list", "new")
EMPTY_HEADERS = {
    *(name for stem in C_HEADERS for name in (f"{stem}.h", f"c{stem}")),
    *UNUSED_HEADERS,
    *BUILT_IN_HEADERS,
}
# libcu++ has these, but each can take a second to compile, so they come only when asked for.
TEMPLATE_HEADERS = (
    *("array", "atomic", "bit", "bitset", "complex", "concepts", "functional", "iterator", "limits", "numbers"),
    *("numeric", "optional", "ratio", "span", "tuple", "type_traits", "utility", "variant"),
)
# To nvcc, <iostream> and its like bring these names along, and programs come to rely on that.
IMPLIED_HEADERS = {
    "type_traits": r"is_(same|integral|floating_point|arithmetic|(un)?signed|pointer|base_of|convertible)(_v)?"
    r"|is_trivial\w*|(aligned_storage|enable_if|conditional|decay|common_type|underlying_type|make_(un)?signed)(_t)?"
    r"|remove_(cv|cvref|const|pointer|reference)(_t)?|void_t|(integral|bool)_constant|(true|false)_type",
    "utility": r"pair|make_pair|declval|exchange|(make_)?(index|integer)_sequence",
    "limits": r"numeric_limits",
    "tuple": r"tuple|make_tuple|tie",
    "array": r"array",
    "/nbgpu/byte.h": r"byte|to_integer",
    "/nbgpu/posix.h": r"ulong|ssize_t|u_char|u_int\d+_t|RAND_MAX",
}
# Without `std::`, a name such as `array` is more likely a variable's.
LACKED_NAME = re.compile(r'namespace "std" has no member (?:\w+ )?"(\w+)"|identifier "(\w+_\w+|ulong)" is undefined')
PROMOTIONS = "nbgpu/detail/promotions.cuh"
NEEDS_PROMOTIONS = ("more than one instance of overloaded function", 'no instance of overloaded function "atomic')
# CUB's own <cub/cub.cuh> refuses NVRTC, since it has host code too. These are the parts that a kernel can call.
CUB_PARTS = {
    "block": (
        "load",  # In CUDA 12.8, it would bring in host code if it came after the others.
        *("adjacent_difference", "discontinuity", "exchange", "histogram", "merge_sort", "radix_rank"),
        *("radix_sort", "reduce", "scan", "shuffle", "store"),
    ),
    "warp": ("exchange", "load", "merge_sort", "reduce", "scan", "store"),
    "thread": ("load", "operators", "reduce", "scan", "store"),
}
LIBRARY_HEADERS = {"cooperative_groups": "cooperative_groups.h", "cub": "cub/cub.cuh", "nvcuda": "mma.h"}

MARK_KERNEL = "nbgpu kernel"
PRELUDE = f"""
#include <nbgpu/detail/c_library.cuh>
#if defined(NBGPU_WANTS_PRELUDE) && __cplusplus >= 201703L
#include <nbgpu/prelude.cuh>
#endif
#undef __global__
#define __global__ _Pragma("message(\\"{MARK_KERNEL}\\")") __attribute__((global))
#define register  // C++17 dropped it, and nvcc still takes it.
#define NBGPU_SPELL(...) NBGPU_QUOTE(__VA_ARGS__)
#define NBGPU_QUOTE(...) #__VA_ARGS__
"""
PRELUDE_FILE = "/nbgpu/marks.h"

# Has debug information describe a function's shared arrays, as local ones.
UNSHARED_FILE = "/nbgpu/unshared.h"

HEADERS = {
    UNSHARED_FILE: "#undef __shared__\n#define __shared__\n",
    PRELUDE_FILE: PRELUDE,
    **dict.fromkeys(sorted(EMPTY_HEADERS), "\n"),
    # Apart from <cstddef>, which would be slower for it, and would take the name `byte` from `using namespace std`.
    "/nbgpu/byte.h": "#include <cuda/std/cstddef>\nnamespace std { using cuda::std::byte, cuda::std::to_integer; }\n",
    "/nbgpu/posix.h": "using ulong = unsigned long;\nusing ssize_t = int64_t;\nusing u_char = unsigned char;\n"
    + "".join(f"using u_int{bits}_t = uint{bits}_t;\n" for bits in (8, 16, 32, 64))
    + "#define RAND_MAX INT_MAX\n",
    "cub/cub.cuh": "".join(
        f"#include <cub/{scope}/{scope}_{part}.cuh>\n" for scope, parts in CUB_PARTS.items() for part in parts
    ),
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
        for name in TEMPLATE_HEADERS
    },
}


def include_dir() -> Path:
    """Returns the folder that holds `<nbgpu/...>`, for `nvcc -I`."""
    return Path(__file__).parent.parent / "include"


def include_dirs() -> list[Path]:
    return [include_dir(), *toolkit().include_dirs]


def implied_headers(errors: Iterable[str]) -> Iterator[str]:
    """Gives the headers that might cure errors in code that nvcc takes. Each costs time, so none comes unasked."""
    for error in errors:
        if error.startswith(NEEDS_PROMOTIONS):
            yield PROMOTIONS
        elif lacked := LACKED_NAME.match(error):
            yield from (name for name, names in IMPLIED_HEADERS.items() if re.fullmatch(names, lacked[1] or lacked[2]))


@functools.cache
def public_headers() -> set[str]:
    return {f"nbgpu/{path.name}" for path in include_dir().glob("nbgpu/*.cuh")}


def header_of(name: str) -> str | None:
    """Returns the header to include for such as `cub`, `gpu::cluster` or `gpu::Random`."""
    if not name.startswith("gpu::"):
        return LIBRARY_HEADERS.get(name)
    word = name.removeprefix("gpu::")
    declaration = re.compile(
        rf"^(namespace gpu::|(class|struct|enum class) (alignas\(.*\) )?|(\S+ )?__device__ [^(]*? ){word}\b"
    )
    # A namespace's own header comes before the others that add to it.
    for header in sorted(public_headers(), key=lambda header: (header != f"nbgpu/{word}.cuh", header)):
        is_in_gpu = False
        for line in (include_dir() / header).read_text(encoding="utf-8").splitlines():
            if line.startswith("namespace gpu"):
                is_in_gpu = line in ("namespace gpu {", f"namespace gpu::{word} {{")
            if is_in_gpu and declaration.match(line):
                return header
    return None


def digest() -> str:
    """Looks at our headers anew each time, so that the cache is not stale for someone who is editing them."""
    paths = sorted(os.path.join(folder, name) for folder, _, names in os.walk(include_dir()) for name in names)
    return _digest(tuple((path, os.stat(path).st_mtime_ns) for path in paths))


@functools.lru_cache(maxsize=1)
def _digest(files: tuple[tuple[str, int], ...]) -> str:
    return hashlib.sha256(b"\0".join(Path(path).read_bytes() for path, _ in files)).hexdigest()
