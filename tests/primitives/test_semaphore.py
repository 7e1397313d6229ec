import numpy as np
import pytest

import nbgpu

# Each turn reads another thread's column of the row before, so a turn out of order changes the result.
SOURCE = """
#include <nbgpu/semaphore.cuh>
__device__ int take_ticket(int* tickets) {
  __shared__ int ticket;
  if (gpu::thread_rank() == 0) ticket = atomicAdd(tickets, 1);
  gpu::barrier();
  return ticket;
}
__device__ void extend(long long* rows, int row, int column, int width) {
  if (row > 0) rows[row * width + column] += rows[(row - 1) * width + (column + 1) % width];
}
__global__ void blocks(long long* rows, int* tickets, int* lock) {
  int ticket = take_ticket(tickets);
  gpu::Semaphore semaphore(lock);
  semaphore.wait(ticket);
  extend(rows, ticket, gpu::thread_rank(), gpu::block_size());
  semaphore.release(ticket + 1);
}
template <int Id>
__device__ void team(long long* rows, int ticket, int* lock) {
  gpu::NamedBarrierSemaphore<Id, 64> semaphore(lock, threadIdx.x);
  if (Id == 1) semaphore.wait_eq(ticket); else semaphore.wait_ge(10 * ticket - 5);
  extend(rows, ticket, threadIdx.x, 64);
  semaphore.arrive_set(Id == 1 ? ticket + 1 : 10 * (ticket + 1));
}
__global__ void teams(long long* rows, int* tickets, int* locks) {
  int ticket = take_ticket(tickets);
  if (threadIdx.y == 0) team<1>(rows, ticket, locks);
  if (threadIdx.y == 1) team<2>(rows + gridDim.x * 64, ticket, locks + 1);
}
__global__ void states(int* lock, int* seen) {
  gpu::Semaphore semaphore(lock);
  seen[0] = semaphore.state();
  seen[1] = semaphore.fetch();
  seen[2] = semaphore.state();
  semaphore.release(9);
  seen[3] = semaphore.state();
}
__global__ void stale(int* lock) {
  gpu::Semaphore semaphore(lock);
  semaphore.wait(0);
  atomicExch(lock, 1);
  semaphore.wait(0);
}
"""


def chained(rows):
    rows = rows.copy()
    for row in range(1, len(rows)):
        rows[row] += np.roll(rows[row - 1], -1)
    return rows


@pytest.mark.parametrize("block_dim", [(1,), (45,), (8, 4, 3)])
def test_blocks_take_turns(device, block_dim):
    rows = np.random.default_rng(0).integers(1 << 40, size=(9, np.prod(block_dim)))
    expected, lock = chained(rows), np.zeros(1, np.int32)
    nbgpu.compile(SOURCE).blocks(rows, np.zeros(1, np.int32), lock, grid_dim=9, block_dim=block_dim)
    np.testing.assert_array_equal(rows, expected)
    assert lock[0] == 9


def test_teams_take_turns_apart_from_the_rest_of_their_block(device):
    rows = np.random.default_rng(0).integers(1 << 40, size=(2, 7, 64))
    expected, locks = [chained(part) for part in rows], np.zeros(2, np.int32)
    nbgpu.compile(SOURCE).teams(rows, np.zeros(1, np.int32), locks, grid_dim=7, block_dim=(64, 3))
    np.testing.assert_array_equal(rows, expected)
    assert locks.tolist() == [7, 70]


def test_the_state_is_the_last_value_seen(device):
    seen = np.zeros(4, np.int32)
    nbgpu.compile(SOURCE).states(np.array([5], np.int32), seen, grid_dim=1, block_dim=1)
    assert seen.tolist() == [-1, 5, 5, 9]


def test_a_second_wait_does_not_pass_on_an_old_value(simulator):
    with pytest.raises(nbgpu.Deadlock):
        nbgpu.compile(SOURCE).stale(np.zeros(1, np.int32), grid_dim=1, block_dim=1)


def test_skipping_the_wait_is_a_race(simulator):
    kernel = nbgpu.compile(SOURCE.replace("semaphore.wait(ticket);", "")).blocks
    with pytest.raises(nbgpu.DataRace, match="rows"):
        kernel(np.ones((3, 32), np.int64), np.zeros(1, np.int32), np.zeros(1, np.int32), grid_dim=3, block_dim=32)


def test_a_team_of_part_of_a_warp_does_not_compile(simulator):
    with pytest.raises(nbgpu.CompileError, match="multiple of 32"):
        nbgpu.compile(SOURCE.replace("<Id, 64>", "<Id, 48>"))
