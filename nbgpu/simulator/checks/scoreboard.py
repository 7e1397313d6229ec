"""The registers that an unfinished `wgmma` is using, and the check that threads leave them alone.

The result is written at once. Each register gets a ticket, which says which commit group is using it. Compilers copy
accumulators about meanwhile, and the assembler removes the copies: so a copy is not a use, and inherits the ticket.
"""

import collections
import itertools

from nbgpu import errors
from nbgpu.native import (
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Indirect,
    Items,
    Record,
    count,
    function,
    maximum,
    rare,
    select,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.native.containers import Map, allocate, entry_for, push
from nbgpu.native.containers import Vector as NativeVector
from nbgpu.ptx.syntax import Immediate, Instruction, Vector, registers_in
from nbgpu.simulator.addresses import is_local
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.reports import Hazard
from nbgpu.simulator.state.events import LoggedEvent
from nbgpu.simulator.state.instrumentation import Step
from nbgpu.simulator.state.records import Block, Launch, Thread

PRODUCT = "wgmma.mma_async"
# From the top, a ticket holds its commit group's number (from 1), its product's number, and these two rules.
NO_READING, NO_WRITING = 1, 2
PRODUCT_SHIFT, GROUP_SHIFT, MOST_PRODUCTS = 2, 12, 1024
# A thread's row counts the groups that it has committed, finished, and committed by its last barrier. Tickets follow.
COMMITTED, FINISHED, AT_BARRIER, FIRST_TICKET = range(4)
CURE = "First commit the product and wait for its group: `gpu::wgmma::commit()`, then `gpu::wgmma::wait<0>(d)`."


class Board(Record):
    """The scoreboard's native state: a row for each resident thread."""

    row_length = Field(U64)
    rows = Indirect(U32)
    product_pcs = Field(U64)
    findings = Embedded(NativeVector)  # Of events, whose kind is the rule that was broken.
    found_pairs = Embedded(Map)


class Tickets:
    """Numbers a kernel's products, and the registers that may come to have a ticket."""

    def __init__(self, kernel: LinkedKernel) -> None:
        self.products = {
            item: number % MOST_PRODUCTS for number, item in enumerate(filter(_is_product, kernel.instructions))
        }
        self.places: dict[tuple[Routine, str], int] = {}
        for routine in kernel.routines.values() if self.products else ():
            pending = [
                name for item in filter(_is_product, routine.instructions) for name in item.writes + _fragment(item)
            ]
            copies = collections.defaultdict[str, list[str]](list)
            for move in (item for item in routine.instructions if item.decoded.name == "mov"):
                for name in move.reads:
                    copies[name] += move.writes
            for name in pending:
                self.places.setdefault((routine, name), FIRST_TICKET + len(self.places))
                pending += copies.pop(name, ())

    def of(self, routine: Routine, names: list[str]) -> list[int]:
        return [self.places[routine, name] for name in names if (routine, name) in self.places]


def _is_product(instruction: Instruction) -> bool:
    return instruction.decoded.name == PRODUCT


def _fragment(product: Instruction) -> list[str]:
    return registers_in(product.operands[1]) if isinstance(product.operands[1], Vector) else []


def _board(launch: Launch) -> Board:
    return Board(Scoreboard.state_of(launch))


def _row(thread: Thread) -> Items[U32]:
    board = _board(thread.launch)
    return Items(U32, board.rows.address + board.row_length * thread.number * 4)


@function
def _check(thread: Thread, place: U32, pc: U32, rule: U32, clears: Bool) -> None:
    row = _row(thread)
    ticket = row[place]
    needs_wait = ticket.has(NO_READING) | (not Exemption.REWRITTEN_FRAGMENT.applies)
    since = select(needs_wait, row[FINISHED], maximum(row[FINISHED], row[AT_BARRIER]))
    with when((ticket >> GROUP_SHIFT > since) & (ticket & rule == rule), unlikely=True):
        _report(thread, pc, rule, ticket)
    with when(clears):
        row[place] = 0


@rare
def _report(thread: Thread, pc: U32, rule: U32, ticket: U32) -> None:
    launch, board = thread.launch, _board(thread.launch)
    product_pc = Items(U32, board.product_pcs)[(ticket >> PRODUCT_SHIFT) % MOST_PRODUCTS]
    pair = entry_for(launch.arena, board.found_pairs, U64(pc) + 1, product_pc)
    with when((pair.value == 0) & (launch.fault_count == 0)):
        pair.value, launch.fuel = 1, 0
        event = LoggedEvent(push(launch.arena, board.findings, LoggedEvent.stride))
        event.kind, event.pc, event.block, event.thread = rule, pc, thread.block.number, thread.index
        event.value, event.detail = ticket, product_pc


@function
def _copy(thread: Thread, destination: U32, source: U32) -> None:
    """Either register may now be overwritten, since the value lives on in the other."""
    row = _row(thread)
    ticket = select(source != 0, row[source], 0)
    is_pending = ticket.has(NO_READING) & (ticket >> GROUP_SHIFT > row[FINISHED])
    # A register that is not pending may be getting its own value back from a spill.
    row[destination] = select(is_pending, ticket & ~NO_WRITING, 0)
    with when(is_pending):
        row[source] = ticket & ~NO_WRITING


@function
def _issue_tickets(thread: Thread, first: U32, stop: U32, pc: U32, product: U32, rules: U32) -> None:
    row = _row(thread)
    Items(U32, _board(thread.launch).product_pcs)[product] = pc
    ticket = row[COMMITTED] + 1 << GROUP_SHIFT | product << PRODUCT_SHIFT | rules
    for place in count(stop, start=first):
        row[place] = ticket


class Scoreboard(Plugin):
    """Owns the tickets, and checks each instruction's registers against them."""

    state_bytes = Board.stride
    exports = (_check, _copy, _issue_tickets)

    def start(self, machine: Machine) -> None:
        self._board = None
        if (tickets := machine.kernel.derived(Tickets)).products:
            self._board = Board.struct.from_address(machine.state_of(self))
            self._board.row_length = FIRST_TICKET + len(tickets.places)

    def inspect(self, machine: Machine) -> None:
        if self._board is None:
            return
        findings = items_of(self._board.findings, LoggedEvent).tolist()
        self._board.findings.length = 0
        for rule, pc, block, index, ticket, product_pc in findings:
            site, product = machine.kernel.locate(pc).site, machine.kernel.locate(product_pc).site
            if not (machine.is_waived(site) or machine.is_waived(product)):
                thread, verb = machine.thread_name(block, index), "reads" if rule == NO_READING else "changes"
                what = "an accumulator" if ticket & NO_READING else "a register of A"
                parties = [(thread, f"{verb} the register at", site), (thread, "started the product at", product)]
                raise Hazard(errors.DataRace, f"{verb} {what} that a `wgmma` is still using", [*parties], CURE)

    def on_block_start(self, block: Block) -> None:
        launch, board = block.launch, _board(block.launch)
        block_bytes = board.row_length * launch.threads_per_block * 4
        with when(block_bytes != 0):
            with when(board.rows.address == 0):
                board.rows = allocate(launch.arena, block_bytes * launch.capacity)
                board.product_pcs = allocate(launch.arena, 4 * MOST_PRODUCTS)
            with when(launch.arena.is_exhausted == 0):
                memset(_row(block.threads[0]).address, 0, block_bytes)

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        kernel, routine, instruction, thread, pc = step
        tickets = kernel.derived(Tickets)
        name = instruction.decoded.name
        if not tickets.products:
            return
        reads, writes = tickets.of(routine, instruction.reads), tickets.of(routine, instruction.writes)
        if name == "barrier":
            _row(thread)[AT_BARRIER] = _row(thread)[COMMITTED]
        elif name == PRODUCT:  # Products queue up on one accumulator with no wait.
            for place in tickets.of(routine, _fragment(instruction)):
                _check(thread, place, pc, NO_READING, False)
        elif name == "mov" and instruction.reads:
            for destination, source in itertools.product(writes, reads or [0]):
                _copy(thread, destination, source)
        elif name == "mov":  # A constant. Loops make the same A afresh on each pass.
            for place in writes:
                _check(thread, place, pc, NO_READING | NO_WRITING, True)
        elif reads or writes:
            # The compiler keeps an accumulator in memory if it cannot unroll a loop over it, or inline a call.
            with when(Bool(True) if address is None else ~is_local(address)):
                for place in reads:
                    _check(thread, place, pc, NO_READING, False)
                for place in writes:
                    _check(thread, place, pc, NO_WRITING, True)

    def after_helper(self, step: Step) -> None:
        kernel, routine, instruction, thread, pc = step
        tickets = kernel.derived(Tickets)
        name = instruction.decoded.name if tickets.products else ""
        if name == PRODUCT:
            for names, rules in ((instruction.writes, NO_READING | NO_WRITING), (_fragment(instruction), NO_WRITING)):
                numbered = enumerate(sorted(tickets.of(routine, names)))
                for _, run in itertools.groupby(numbered, lambda item: item[1] - item[0]):
                    places = [place for _, place in run]
                    _issue_tickets(thread, places[0], places[-1] + 1, pc, tickets.products[instruction], rules)
        elif name == "wgmma.commit_group":
            _row(thread)[COMMITTED] += 1
        elif name == "wgmma.wait_group" and isinstance(allowed := instruction.operands[0], Immediate):
            row = _row(thread)
            row[FINISHED] = maximum(row[FINISHED] + int(allowed.value), row[COMMITTED]) - int(allowed.value)
