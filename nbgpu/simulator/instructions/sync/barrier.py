"""The barriers of a block, and of a cluster."""

from nbgpu.native import U32
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import emitted
from nbgpu.simulator.engine.waits import HAS_COUNT, HAS_VOTE, IS_ALIGNED, PTX_LINE_SHIFT, arrive_at_cluster
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.records import BARRIER_COUNT, State


@emitted(r"(bar|barrier)(?:\.cta)?\.(sync|arrive|red)(\.popc|\.and|\.or)?(\.aligned)?(?:\.u32|\.pred)?")
def barrier(emitter: Emitter, family: str, action: str, reduction: str, aligned: str) -> None:
    warp, lane, operands = emitter.warp, emitter.lane, emitter.operands
    key = emitter.instruction.line << PTX_LINE_SHIFT
    if action == "red":
        warp.values[lane] = emitter.demand(operands[-1], "pred", Use.IS_COUNTED_AT_A_BARRIER)
        key, operands = key | HAS_VOTE, operands[1:-1]
    number, *thread_count = (emitter.demand(operand, "u32", Use.PICKS_A_BARRIER) for operand in operands)
    if thread_count:  # A named barrier is meant to be reached from different lines.
        warp.masks[lane], key = thread_count[0], key | HAS_COUNT
    elif family == "bar" or aligned:
        key |= IS_ALIGNED
    warp.keys[lane] = number % BARRIER_COUNT | key
    emitter.wait(State.ARRIVED if action == "arrive" else State.ARRIVING)
    if action == "red":
        true_votes, voters = U32(warp.results[lane]), U32(warp.results[lane] >> 32)
        result = true_votes if reduction == "popc" else true_votes == voters if reduction == "and" else true_votes != 0
        emitter.write(emitter.operands[0], "u32" if reduction == "popc" else "pred", result)


@emitted(r"barrier\.cluster\.arrive(\.release|\.relaxed)?(?:\.aligned)?")
def arrive(emitter: Emitter, order: str) -> None:
    has_tensor_memory = any(name.startswith("tcgen05") for name in emitter.kernel.opcode_names)
    releases = order != "relaxed" or (has_tensor_memory and Exemption.RELAXED_CLUSTER_ARRIVAL.applies)
    arrive_at_cluster(emitter.thread, releases)


@emitted(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def wait(emitter: Emitter) -> None:
    emitter.wait(State.CLUSTER)
