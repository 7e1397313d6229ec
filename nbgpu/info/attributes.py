"""The driver's device attributes that an `Info` can answer, for a device that has no driver."""

from nbgpu.info.facts import Info


def attributes_of(info: Info) -> dict[str, int]:
    return {
        "COMPUTE_CAPABILITY_MAJOR": info.compute[0],
        "COMPUTE_CAPABILITY_MINOR": info.compute[1],
        "MULTIPROCESSOR_COUNT": info.sm_count,
        "WARP_SIZE": info.warp_size,
        "L2_CACHE_SIZE": info.l2_bytes,
        "MAX_THREADS_PER_BLOCK": info.max_thread_block_size,
        "MAX_THREADS_PER_MULTIPROCESSOR": info.threads_per_sm,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": info.max_blocks_per_multiprocessor,
        "MAX_REGISTERS_PER_BLOCK": info.max_registers_per_block,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": info.register_file_size,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": info.max_shared_bytes_per_block,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": info.shared_memory_per_multiprocessor,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": info.reserved_shared_bytes,
        "TOTAL_CONSTANT_MEMORY": 64 << 10,
        "COOPERATIVE_LAUNCH": 1,
        "CLUSTER_LAUNCH": int(info.max_cluster_size > 1),
        **{f"MAX_BLOCK_DIM_{axis}": size for axis, size in zip("XYZ", info.max_block_dim)},
        **{f"MAX_GRID_DIM_{axis}": size for axis, size in zip("XYZ", info.max_grid_dim)},
    }
