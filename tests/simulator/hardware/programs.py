"""Random kernels with no undefined behaviour, so that every compiler and every GPU must give the same answer."""

import random

import numpy as np

import nbgpu
from tests.simulator.hardware.inputs import noise

VARIABLES = ("a", "b", "c", "d")
EXPRESSIONS = [
    *(f"({{0}} {operator} {{1}})" for operator in "+-*^&|"),
    *(
        "({0} / ({1} | 1))",
        "({0} % ({1} % 50 + 1))",
        "({0} << {1} % 32)",
        "({0} >> {1} % 32)",
        "unsigned(int({0}) >> {1} % 32)",
    ),
    *(
        "min({0}, {1})",
        "unsigned(max(int({0}), int({1})))",
        "__umulhi({0}, {1})",
        "unsigned(__popc({0}))",
        "unsigned(short({0}))",
    ),
    *("unsigned((signed char)({0}))", "unsigned(1ull * {0} * {1} / ({2} | 5ull))", "({0} < {1} ? {2} : {0})"),
    "__float_as_uint(__fmaf_rn(float({0} % 1000), 0.37f, float(int({1}))))",
    "unsigned(__fdiv_rn(float({0} % 9999), float({1} % 77 + 1)))",
    "unsigned(__dsqrt_rn(double({0})))",
    *("own[{0} % 6]", "table[{0} % 5]", "input[{0} % 64]", "helper({0}, {1})", "mix(Pair{{char({0}), {1}}}).wide"),
]
STATEMENTS = [
    "{v} = {0};",
    "{v} += {0};",
    "own[{0} % 6] = {1};",
    "atomicAdd(totals + {0} % 4, {1});",
    "atomicMax(totals + 4, {0});",
]
# These need the whole block.
TOGETHER = [
    "{v} = __shfl_sync(warp, {0}, {1} % lanes);",
    "{v} ^= __ballot_sync(warp, {0} % 3 == 0);",
    "{v} += __shfl_up_sync(warp, {0}, 3) + __match_any_sync(warp, {1} % 4);",
    "{v} += __syncthreads_count({0} & 1);",
    "__syncthreads(); tile[t] = {0}; __syncthreads(); {v} = tile[{1} % blockDim.x];",
]
FRAME = """
__constant__ unsigned table[5] = {3, 1, 0x80000000, 77, 0xfffffffe};
struct Pair { char narrow; unsigned wide; };
__noinline__ Pair mix(Pair pair) { pair.wide += pair.narrow & 0x7f; return pair; }
__noinline__ unsigned helper(unsigned x, unsigned y) { return x %% 4 ? helper(x %% 4 - 1, y * 3) + y : y ^ 5; }
__global__ void program(const unsigned* input, unsigned* out, unsigned* totals) {
  __shared__ unsigned tile[128];
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t, lanes = min(32u, blockDim.x - t / 32 * 32);
  unsigned warp = ~0u >> (32 - lanes), a = input[i %% 64], b = t, c = blockIdx.x, d = i, own[6] = {a, 1, b, 3, c, 5};
  %s
  out[i] = a ^ b * 3 ^ c * 5 ^ d * 7 ^ own[a %% 6];
}"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed).random  # The one method whose sequence Python promises to keep.

    def pick(self, options):
        return options[int(self.random() * len(options))]

    def expression(self, depth=2):
        if depth == 0 or self.random() < 0.25:
            return self.pick([*VARIABLES, *VARIABLES, "t", "blockIdx.x", f"{int(2 ** (32 * self.random()))}u"])
        return self.pick(EXPRESSIONS).format(*(self.expression(depth - 1) for _ in range(3)))

    def condition(self):
        return self.pick(
            ["{0} % 3 == 0", "{0} < {1}", "t < {0} % 128", "blockIdx.x % 2", "t & 32", "i % 7 > 1"]
        ).format(self.expression(1), self.expression(1))

    def block(self, depth, together, in_loop):
        return "{ " + "\n".join(self.statement(depth, together, in_loop) for _ in range(self.pick([2, 3, 4]))) + " }"

    def statement(self, depth, together, in_loop):
        kinds = ["plain"] * 3 + ["together"] * 2 * together + ["jump"] * in_loop
        kind = self.pick(kinds + ["if", "if", "loop", "switch", *["rounds"] * together] * (depth > 0))
        if kind in ("plain", "together"):
            template = self.pick(STATEMENTS if kind == "plain" else TOGETHER)
            return template.format(self.expression(), self.expression(), v=self.pick(VARIABLES))
        if kind == "jump":
            return f"if ({self.condition()}) {self.pick(['break', 'continue'])};"
        if kind == "if":
            condition, first, second = self.condition(), *(self.block(depth - 1, False, in_loop) for _ in range(2))
            return f"if ({condition}) {first} else {second}"
        if kind == "switch":
            cases = (
                f"case {n}: {self.statement(0, False, False)} {self.pick(['break;', 'break;', ''])}" for n in range(5)
            )
            return f"switch ({self.expression(1)} % 6) {{ {' '.join(cases)} }}"
        count = "blockIdx.x % 3 + 1" if kind == "rounds" else f"{self.expression(1)} % 5"
        return (
            f"for (unsigned n{depth} = {count}; n{depth}--;) {self.block(depth - 1, kind == 'rounds', kind == 'loop')}"
        )


def run(seed):
    writer = Writer(seed)
    source = FRAME % "\n".join(writer.statement(2 + seed % 2, True, False) for _ in range(6 - seed % 2 * 3))
    blocks, threads = writer.pick([1, 3, 6]), writer.pick([7, 32, 50, 96, 128])
    out, totals = np.zeros(blocks * threads, np.uint32), np.zeros(5, np.uint32)
    kernel = nbgpu.compile(source, options=["--disable-warnings"]).program
    kernel(noise(f"program {seed}", 64).astype(np.uint32), out, totals, grid_dim=blocks, block_dim=threads)
    return np.concatenate([out, totals])
