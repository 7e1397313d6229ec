"""Random kernels whose addresses depend on data, floats, loop counts and branches, each with a twin in Python."""

import collections
from typing import NamedTuple

import numpy as np

THREADS, SHARED = 32, 1024
SOURCE = f"""__global__ void k(const int* data, const float* reals, int n, int m, float f,
                  const int* a, int* b, volatile short* c, int* sums, int width) {{{{
  gpu::Tensor<const int, 2> v{{{{a, {{{{2, width}}}}, {{{{0, 1}}}}}}}};
  __shared__ int s[{SHARED}];
  int t = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
  for (int i = threadIdx.x; i < {SHARED}; i += {THREADS}) s[i] = i;
  __syncthreads();
{{}}
  sums[t] = sum;
}}}}"""
SCALARS = [("t", "t"), ("n", "n"), ("m", "m"), ("int(f)", "int(f)")]
FROM_MEMORY = [("data[threadIdx.x]", f"data[t % {THREADS}]"), ("int(reals[threadIdx.x])", f"int(reals[t % {THREADS}])")]
ACCESSES = [
    *[("sum += a[{}];", "sum += 3 * touch('a', {})")] * 3,
    (
        "sum += a[{0}] + a[{0} + 1] + a[{0} + 3];",
        "sum += 3 * (touch('a', {0}) + touch('a', {0} + 1) + touch('a', {0} + 3))",
    ),
    *[("sum += v(t & 1, {});", "sum += 3 * touch('a', touch('v', {}))")] * 2,
    ("sum += s[{}];", "sum += touch('s', {})"),
    ("atomicAdd(b + ({}), 1);", "touch('b', {})"),
    ("c[{}] = 7;", "touch('c', {})"),
]


class Outside(Exception):
    pass


class Values(NamedTuple):
    data: np.ndarray
    reals: np.ndarray
    n: int
    m: int
    f: float
    blocks: int


class RandomKernel:
    """`a[i]` must hold `3 * i`. The tensor `v` is a view of its first `width` elements."""

    def __init__(self, rng):
        self._rng = rng
        self._atoms = SCALARS + FROM_MEMORY * int(rng.integers(3))  # One kernel in three can lose all its guards.
        lines = [line for _ in range(rng.integers(2, 5)) for line in self._statement([], 1)]
        self.source = SOURCE.format("\n".join(cpp for cpp, _ in lines))
        body = "\n".join(python for _, python in lines)
        self._twin = f"def thread(t, data, reals, n, m, f, touch):\n  sum = 0\n{body}\n  return sum"

    def run(self, values, sizes):
        """Returns each thread's sum, and how often each element is touched; or None, if one is outside its array."""
        scope, touched = {}, collections.defaultdict(collections.Counter)
        exec(self._twin, scope)

        def touch(array, index):
            if not 0 <= index < {**sizes, "s": SHARED}[array]:
                raise Outside
            touched[array][index] += 1
            return index

        arguments = (values.data.tolist(), values.reals.tolist(), *values[2:5], touch)
        try:
            return [scope["thread"](t, *arguments) for t in range(values.blocks * THREADS)], touched
        except Outside:
            return None

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _expression(self, counters):
        atoms = [self._pick(self._atoms) for _ in range(2)]
        if counters:
            atoms[0] = (self._pick(counters),) * 2
        number = self._rng.integers(1, 5)
        forms = [
            "{0}",
            "{0} + {1}",
            f"{{0}} * {number} + {{1}}",
            f"{{0}} + {number}",
            "max({0}, {1})",
            "{0} * min(m, 9) + t",
        ]
        form = self._pick([*forms, "70 - {0} + {1}", "({0} & 15) + {1}"])
        return tuple(form.format(*spellings) for spellings in zip(*atoms))

    def _statement(self, counters, depth):
        """Returns lines, each in both languages."""
        kind, indent = self._rng.integers(4) if depth < 3 else 0, "  " * depth
        cpp, python = self._expression(counters)
        if kind == 0:
            return [tuple(indent + form.format(index) for form, index in zip(self._pick(ACCESSES), (cpp, python)))]
        if kind == 1:
            limit = self._rng.integers(2, 30)
            heads = [(f"if (({cpp}) > {limit}) {{", f"if ({python}) > {limit}:")]
        else:
            name, step = f"i{depth}", self._rng.integers(1, 4)
            loop = f"for (int {name} = 0, end = min({cpp}, 24); {name} < end; {name} += {step}) {{"
            heads, counters = [(loop, f"for {name} in range(0, min({python}, 24), {step}):")], [*counters, name]
            if kind == 3:
                cpp, python = self._pick(self._atoms)
                heads.append((f"  if ({name} > {cpp}) break;", f"  if {name} > {python}: break"))
        inner = [line for _ in range(self._rng.integers(1, 3)) for line in self._statement(counters, depth + 1)]
        return [*((indent + cpp, indent + python) for cpp, python in heads), *inner, (indent + "}", "")]
