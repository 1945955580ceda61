"""The model of a processor that schedules are chosen from."""

from __future__ import annotations

from dataclasses import dataclass, replace

LINE = 64  # bytes of a cache line
WAY = 4096  # lines that lie a multiple of this many bytes apart share a set of the first cache
NON_TEMPORAL = 4  # as the level of a prefetch: for a line that no cache should keep after its use


@dataclass(frozen=True)
class Processor:
    """LLVM's names for a CPU, its caches, and the costs and thresholds that schedules rest on.

    The defaults were measured on AMD Zen 5. The number of threads is left out on purpose, since
    results may not depend on it.
    """

    triple: str
    cpu: str
    features: frozenset[str]  # all that it has, implied ones included

    # Caches.
    l1: int = 32 << 10  # bytes
    l2: int = 1 << 20  # bytes
    l3: int = 32 << 20  # bytes
    l1_ways: int = 8  # lines that a set of the first cache holds

    # One core.
    cycles_per_ns: float = 3.5
    instructions_per_ns: int = 8  # simple vector instructions
    fma_latency_cycles: int = 4
    fmas_per_cycle: int = 2
    loads_per_cycle: int = 2
    l2_bytes_per_ns: int = 90  # loads and stores together
    l2_bytes_per_cycle: int = 22  # loads alone
    memory_bytes_per_cycle: int = 6
    accumulators: int = 4  # independent chains that hide the latency of an addition
    heavy_body: int = 24  # instructions; a longer loop body overlaps with itself without unrolling
    long_running: int = 200_000  # instructions run, from which a tenth off is worth more code

    # Threads.
    line_transfer_ns: int = 20  # for each of many cache lines that another core has written
    parallel_ns: int = 1600  # work below which waking a second thread does not pay
    launch_cycles: int = 1500  # a step of its own, and the wait for all threads after it
    chunk_ns: int = 600  # work that makes a chunk of a reduction worth its partial results
    wanted_blocks: int = 256  # blocks of a kernel, enough to share out evenly over 64 cores
    wanted_chunks: int = 128  # tasks of a reduction, each of which leaves partial results

    # Blocks, in bytes of one operand.
    smallest_block_bytes: int = 1 << 10
    largest_block_bytes: int = 16 << 10
    staged_block_bytes: int = 4 << 10  # a larger buffer stops reads and writes from overlapping
    aligned_row_bytes: int = 1 << 10  # from this length on, a masked start pays for aligned stores
    accumulated_bytes: int = 16 << 10  # the sums of a strip of columns, held in the first cache
    permuted_run_bytes: int = 512  # in a row, where operands lie in different orders
    cached_run_bytes: int = 128  # in a row, for a transposition that fits the caches
    whole_row_bytes: int = 2 << 10  # a transposition cuts no shorter rows that start within lines
    transposed_side: int = 128  # elements; a larger square and the next outgrow the second cache

    # Matrix products and convolutions.
    tile_cycles: int = 30  # the instructions around the steps of a register tile
    copy_cycles: float = 1.5  # to move a register within the first cache
    transposition_cycles: float = 4.5  # the same, for each register of a transposed square
    panel_rows: int = 512  # rows that share one packed panel, and stay in the second cache
    panel_widening_rows: int = 32  # for more, widening into a panel beats widening in each tile
    stored_widening_rows: int = 64  # for more, frozen halves are worth keeping as float32

    # Main memory.
    prefetch_bytes: int = 2048  # how far ahead to fetch
    product_prefetch_bytes: int = 9 << 10  # the same, for weights that meet only a few rows
    bypasses_l3: bool = False  # whether those are kept out of the last cache: see `streaming`
    piece_bytes: int = 128 << 10  # a launch that goes backwards still takes so much in order
    prefetch_streams: int = 16  # runs of memory that the hardware follows at once
    stream_gap_bytes: int = 64 << 10  # from this distance on, two runs are fetched independently
    # Stores bypass the cache if the bytes moved, or those read, times these weights exceed `l3`.
    streaming_moved_weight: float = 0.8
    streaming_read_weight: float = 1.8
    staging_from_l3s: float = 1.5  # multiples of `l3` from which a detour through a buffer pays

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.features & {"avx512bw", "neon"} else 16

    def streaming(self) -> Processor:
        """For a model whose weights outgrow the caches, so that they only push other data out.

        Zen's non-temporal prefetch is as fast as the plain one. Intel's skips the second cache.
        """
        return replace(self, bypasses_l3=self.cpu.startswith("znver"))


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_SSE = frozenset({"sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX2 = _SSE | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

PROCESSORS = {
    "sse": Processor(_X86, "x86-64-v2", _SSE, l2=256 << 10),
    "avx2": Processor(_X86, "x86-64-v3", _AVX2, l2=512 << 10),
    "avx512": Processor(_X86, "x86-64-v4", _AVX512),
    "neon": Processor(_ARM, "generic", frozenset({"neon", "fp-armv8"}), l1=64 << 10),
}
