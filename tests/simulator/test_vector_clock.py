import ctypes
import random

from nbgpu.native import jit
from nbgpu.native.containers import Arena, free_all
from nbgpu.native.module import IrModule
from nbgpu.simulator.checks.races.vector_clock import Clocks, advance, epoch_of, join


def test_clocks_agree_with_dictionaries_in_whatever_order_they_are_read():
    module = IrModule({})
    for function in (advance, epoch_of, join, free_all):
        function.export(module)
    code = jit.build("vector clocks", lambda: module, is_optimized=False)
    generator, arena = random.Random(0), Arena.struct()
    clocks = Clocks.struct(arena=ctypes.addressof(arena))
    state, made = ctypes.addressof(clocks), [(0, {})]
    actors = [0, *(generator.getrandbits(generator.choice([3, 9, 40])) for _ in range(60))]

    def pick():
        return made[-1] if generator.random() < 0.7 else generator.choice(made)

    for step in range(6000):
        (clock, entries), (other, other_entries), actor = pick(), generator.choice(made), generator.choice(actors)
        if (choice := generator.random()) < 0.9:
            epoch = generator.randrange(step + 1)
            made.append(
                (code[advance](state, clock, actor, epoch), entries | {actor: max(entries.get(actor, 0), epoch)})
            )
        elif choice < 0.95:
            joined = {key: max(entries.get(key, 0), other_entries.get(key, 0)) for key in actors}
            made.append((code[join](state, clock, other), joined))
        else:
            assert code[epoch_of](state, other, actor) == other_entries.get(actor, 0)
    for clock, entries in generator.sample(made, 500):
        assert [code[epoch_of](state, clock, actor) for actor in actors] == [entries.get(actor, 0) for actor in actors]
    code[free_all](ctypes.addressof(arena))
