"""What each machine instruction asks of an SM, as far as that does not depend on its addresses."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.machine_code import MachineCode, MachineInstruction
from nbgpu.measure.estimating.multiprocessor import (
    BARRIERS,
    PRODUCT_SCOREBOARD,
    REGISTER_BANKS,
    REMEMBERED,
    HardwareUnit,
    MachineOperation,
    OperationKind,
    Pipe,
)
from nbgpu.measure.estimating.trace import SharedCost, WarpTrace
from nbgpu.sizes import LINE_BYTES, WARP_SIZE, WORD_BYTES

_NAMES_BY_PIPE = {
    Pipe.FP32: "FFMA FMUL FADD",
    Pipe.MULTIPLY: "IMAD IMUL IDP",
    Pipe.LOGIC: "IADD3 IADD LOP3 SHF LEA ISETP FSETP FSET SEL FSEL MOV PRMT IMNMX VIMNMX VIMNMX3 VIADDMNMX FMNMX IABS "
    "PLOP3 P2R R2P CS2R F2FP I2FP F2IP SGXT BMSK VOTE VABSDIFF",
    Pipe.FP16: "HFMA2 HADD2 HMUL2 HSETP2 HSET2 HMNMX2",
    Pipe.FP64: "DFMA DADD DMUL DSETP",
    Pipe.SPECIAL: "MUFU F2I I2F F2F FRND POPC FLO BREV FCHK",
    Pipe.CONSTANT: "LDC",
}
PIPES = {name: pipe for pipe, names in _NAMES_BY_PIPE.items() for name in names.split()}
KINDS = {
    **dict.fromkeys(("LDGSTS", "UTMASTG", "UTMAREDG", "UTCHMMA", "UTCQMMA", "UTCIMMA", "UTCOMMA"), OperationKind.ASYNC),
    **dict.fromkeys(("LDGDEPBAR", "UTMACMDFLUSH"), OperationKind.COMMIT),
    "UCGABAR_WAIT": OperationKind.BARRIER,
}
SHARED_ACCESSES = ("LDS", "STS", "LDSM", "STSM", "ATOMS")
GENERIC_ACCESSES = ("LD", "ST", "ATOM")
TEXTURE_FETCHES = ("TEX", "TLD", "TLD4")
GLOBAL_ACCESSES = ("LDG", "STG", "ATOMG", "RED", "REDG", "LDGSTS", "LDL", "STL", *TEXTURE_FETCHES, *GENERIC_ACCESSES)
BULK_COPIES = ("UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED")
LANE_EXCHANGES = ("SHFL", "MATCH", "REDUX", "MOVM")
TWO_PASSES = re.compile(r"IMAD.*(WIDE|HI)|HADD2\.F32|REDUX")  # Through their pipe or unit.
SOURCES = re.compile(r"(?:^|,) (?!!?U?P)(?:[-|~]*R(\d+)\|?(\.reuse)?)?")  # Each gives a register's number, or nothing.
PRODUCT = re.compile(r"([HIQDB])(G?)MMA\.(?:SP\.)?(?:(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+))")
# How much quicker than for halves the tensor cores are.
PRODUCT_SPEEDS = {"TF32": 0.5, "tf32": 0.5, "H": 1, "f16": 1, "bf16": 1, "B": 16}
NARROW_SPEED = 2


def width_of(instruction: MachineInstruction) -> int:
    """Returns the bytes that each lane of an access moves."""
    if instruction.name in ("LDSM", "STSM"):
        return 16
    match = re.search(r"\.[USF]?(8|16|64|128|256)\b(?!B)", instruction.opcode)
    return int(match[1]) // 8 if match else WORD_BYTES


def describe(code: MachineCode, trace: WarpTrace, constants: Constants) -> Array:
    """Returns a `MachineOperation` for each instruction. An access of global memory is given as one that hits L1."""
    operations = np.zeros(len(code.instructions), MachineOperation.dtype)
    for name in ("stall", "wait_mask", "write_scoreboard", "read_scoreboard"):
        operations[name] = [getattr(instruction, name) for instruction in code.instructions]
    operations["origin"] = np.arange(len(operations))
    operations["issue_cycles"], operations["bank_reads"] = 1, list(_bank_reads(code))
    pipe_cycles = {pipe: getattr(constants, f"{pipe.name.lower()}_cycles") for pipe in _NAMES_BY_PIPE}
    latencies = dict.fromkeys((Pipe.SPECIAL, Pipe.FP64), constants.special_latency)
    for instruction, operation in zip(code.instructions, operations):
        name = instruction.name
        # Only instructions that a scoreboard counts need a latency: the stalls cover the others'.
        operation["kind"], operation["latency"] = KINDS.get(name, OperationKind.PLAIN), constants.constant_latency
        if pipe := PIPES.get(name):
            passes: float = 2 if TWO_PASSES.match(instruction.opcode) else 1
            if pipe is Pipe.CONSTANT:
                is_indexed = re.search(r"\]\[R\d", instruction.operands)
                passes = trace.distinct_values.get(instruction.ptx_line, 1) if is_indexed else 1 / pipe_cycles[pipe]
            operation["pipe"], operation["pipe_cycles"] = pipe, passes * pipe_cycles[pipe]
            operation["latency"] = latencies.get(pipe, constants.constant_latency)
        elif name in SHARED_ACCESSES or (name in GENERIC_ACCESSES and instruction.ptx_line in trace.shared_costs):
            _share(operation, instruction, trace, constants)
        elif name in GLOBAL_ACCESSES:
            operation["unit_cycles"][HardwareUnit.L1] = max(width_of(instruction) // WORD_BYTES, 1)
            operation["latency"] = constants.l1_latency
        elif name == "MATCH":
            values = trace.distinct_values.get(instruction.ptx_line, 1)
            operation["unit_cycles"][HardwareUnit.BARRIER] = values * constants.match_cycles
            operation["latency"] = constants.shuffle_latency
        elif name in LANE_EXCHANGES:
            operation["unit_cycles"][HardwareUnit.L1] = constants.shuffle_cycles * (2 if TWO_PASSES.match(name) else 1)
            operation["latency"] = constants.shuffle_latency
        elif "MMA" in name:
            _multiply(operation, instruction, trace.product_flops, constants)
        elif name == "RET":
            operation["stall"] += constants.return_latency
        elif name in ("BRA", "BRX"):
            operation["stall"] += constants.divergence_latency * trace.extra_paths.get(instruction.ptx_line, 0)
        else:
            _synchronize(operation, instruction, constants)
    return operations


def _bank_reads(code: MachineCode) -> Iterator[list[int]]:
    """Yields how many registers each instruction reads from each bank. One that was marked `reuse` is still at hand."""
    kept: dict[int, str] = {}
    for instruction in code.instructions:
        pipe = PIPES.get(instruction.name)
        sources = list(enumerate(SOURCES.findall(instruction.operands.partition(",")[2]) if pipe else ()))
        firsts = {int(number) for place, (number, _) in sources if number and kept.get(place) != number}
        kept |= {place: number if reuse else "" for place, (number, reuse) in sources}
        registers = [first + word for first in firsts for word in range(1 + (pipe is Pipe.FP64))]
        yield [sum(register % REGISTER_BANKS == bank for register in registers) for bank in range(REGISTER_BANKS)]


def _share(operation: np.void, instruction: MachineInstruction, trace: WarpTrace, constants: Constants) -> None:
    width, known = width_of(instruction), trace.shared_costs.get(instruction.ptx_line)
    cost = known(width) if known else SharedCost(max(width // WORD_BYTES, 1), 0, 1)
    cycles, operation["latency"] = cost.passes, constants.shared_latency
    if instruction.name in ("LDSM", "STSM"):  # One `wmma` load may be several of these.
        matrices = int(instruction.opcode[-1]) if instruction.opcode[-2:] in (".2", ".4") else 1
        cycles = matrices * cost.passes / (cost.passes - cost.conflicts)
    elif "CAS" in instruction.opcode and "SPIN" in instruction.opcode:
        # A loop of loads and compare-and-swaps, in each round of which one lane at each address succeeds.
        # Where a warp's lanes all want one address, the block's other warps are taken to want it too.
        rounds = cost.crowd * (1 + (trace.warps_per_block - 1) * (cost.crowd - 1) / (WARP_SIZE - 1))
        cycles = rounds * (1 + constants.shared_atomic_cycles) * max(cost.passes / cost.crowd, 1)
        operation["latency"] += (rounds - 1) * constants.shared_loop_latency
    elif instruction.name.startswith("ATOM"):
        cycles *= constants.shared_atomic_cycles
    else:
        operation["latency"] += cost.conflicts  # A pass takes a cycle of the unit's time, but two of the warp's.
    operation["unit_cycles"][HardwareUnit.L1] = cycles


def _multiply(
    operation: np.void, instruction: MachineInstruction, flops: Mapping[int, tuple[str, float]], constants: Constants
) -> None:
    operation["pipe"], operation["latency"] = Pipe.TENSOR, constants.wgmma_latency
    if not (match := PRODUCT.match(instruction.opcode)):
        # One thread starts a `tcgen05` product for the whole SM.
        kind, size = flops.get(instruction.ptx_line, ("f16", 0))
        operation["unit_cycles"][HardwareUnit.TENSOR] = (
            size / 4 / constants.wgmma_flops / PRODUCT_SPEEDS.get(kind, NARROW_SPEED)
        )
        return
    letter, is_warpgroups, (m, n, k) = match[1], bool(match[2]), map(int, filter(None, match.groups()[2:]))
    speed = PRODUCT_SPEEDS.get("TF32" if "TF32" in instruction.opcode else letter, NARROW_SPEED)
    speed *= 2 if ".SP." in instruction.opcode else 1
    if not is_warpgroups:
        rate = constants.mma_fp64_flops if letter == "D" else speed * constants.mma_flops
        operation["pipe_cycles"] = max(2 * m * n * k / rate, constants.mma_least_cycles)
        operation["latency"] = constants.special_latency
        return
    # Each of the four warps does a quarter. The product is 32 bytes deep, and A may come from registers.
    rows = n + m * instruction.operands.split(", ")[1].startswith("gdesc")
    operation["unit_cycles"][HardwareUnit.L1] = rows * 32 / LINE_BYTES / 4
    operation["unit_cycles"][HardwareUnit.TENSOR] = 2 * m * n * k / 16 / (speed * constants.wgmma_flops)
    operation["pipe"] = Pipe.NONE
    if "gsb0" in instruction.operands:
        operation["write_scoreboard"] = PRODUCT_SCOREBOARD


def _synchronize(operation: np.void, instruction: MachineInstruction, constants: Constants) -> None:
    name, numbers = instruction.name, [int(word, 16) for word in re.findall(r"\b0x[0-9a-f]+\b", instruction.operands)]
    if name == "BAR":
        operation["kind"] = OperationKind.ARRIVE if "ARV" in instruction.opcode else OperationKind.BARRIER
        operation["latency"] = constants.barrier_latency
        operation["unit_cycles"][HardwareUnit.BARRIER] = constants.barrier_cycles
        operation["target"] = numbers[0] % BARRIERS if instruction.operands.startswith("0x") else BARRIERS - 1
        operation["amount"] = numbers[-1] // WARP_SIZE if ", 0x" in instruction.operands else 0
    elif match := re.match(r"(?:SB(\d)|gsb0), 0x(\w+)", instruction.operands):
        operation["kind"], operation["target"] = OperationKind.WAIT_GROUP, int(match[1] or PRODUCT_SCOREBOARD)
        operation["amount"] = min(int(match[2], 16), REMEMBERED - 1)
    elif name == "UCGABAR_WAIT" or (name == "MEMBAR" and "CTA" not in instruction.opcode):
        operation["latency"] = constants.l2_latency
        operation["stall"] += 2 * constants.l2_latency * (name == "MEMBAR")  # For earlier stores, and then itself.
    elif operation["kind"] == OperationKind.COMMIT:
        operation["latency"] = 0
