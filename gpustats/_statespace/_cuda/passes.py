"""Launching the filter and the smoother."""

import functools
import math
from typing import NamedTuple

import cupy

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import Card, current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    Workspace,
    ceil_div,
    next_power_of_two,
    round_up,
)
from gpustats._statespace._cuda.source import layout_source
from gpustats._statespace.layout import Layout
from gpustats._statespace.records import Inputs, Outputs, Total

_FILES = {
    "filter_series": KernelFile("statespace/forward.cu"),
    "smooth_series": KernelFile("statespace/backward.cu"),
}
_SEAMS = KernelFile("statespace/seams.cu")

_MOST_IN_A_THREAD = 6  # states; with more, the covariance and the transition overflow its registers
_RECORDS_IN_CACHE = 5  # for each thread of a full card
_BLOCK = 64  # threads; small blocks spread a small batch over the card


def _threads(layout: Layout) -> int:
    """Of the group that takes a task."""
    return 1 if layout.size <= _MOST_IN_A_THREAD else next_power_of_two(layout.size)


def busy_tasks(layout: Layout) -> int:
    return current_card().multiprocessors * 128 // _threads(layout)


def trail_words(layout: Layout, is_gradient: bool) -> int:
    """The kernel bounds its own records."""
    return 0


class _Launch(NamedTuple):
    kernel: Kernel
    threads: int  # of a block
    groups: int  # in a block
    group_bytes: int  # the size of Filter::Memory or Smoother::Memory, if it is not a thread's own
    on_chip: bool

    def blocks(self, n_tasks: int, has_scratch: bool) -> int:
        """Blocks that keep something in global memory take task after task, which bounds it."""
        blocks = ceil_div(n_tasks, self.groups)
        if self.on_chip and not has_scratch:
            return blocks
        shared_bytes = self.groups * self.group_bytes * self.on_chip
        return min(blocks, self.kernel.resident_blocks(self.threads, shared_bytes))

    def __call__(self, blocks: int, *arguments: Array, flag: int | None) -> None:
        space = Workspace.allocate(blocks, self.groups * self.group_bytes)
        more = space.buffer, self.group_bytes, flag
        self.kernel(blocks, self.threads, *arguments, *more, shared_bytes=space.shared_bytes)


@functools.lru_cache(maxsize=256)
def _launch(layout: Layout, name: str, option: bool, card: Card, device: int) -> _Launch:
    size, own = layout.size, _threads(layout)
    square = size * (size | 1)
    words = 2 * square + 5 * size
    if name == "smooth_series":
        words += 2 * square + 2 * size if layout.needs_states(option) else 1
    group_bytes = round_up(8 * words, 32) * (own > 1)
    threads = _BLOCK if own < WARP_SIZE else own
    block_bytes = threads // own * group_bytes
    on_chip = not Workspace.global_bytes(block_bytes)
    kernel = _FILES[name].followed_by(layout_source(layout))(name, "Layout", own, on_chip, option)
    return _Launch(kernel, threads, threads // own, group_bytes, on_chip)


def launch_for(layout: Layout, name: str, option: bool) -> _Launch:
    return _launch(layout, name, option, current_card(), cupy.cuda.runtime.getDevice())


def forward(
    layout: Layout, inputs: Inputs, out: Outputs, seams: Array | None, flag: int | None
) -> Array:
    count = len(inputs.tasks)
    launch = launch_for(layout, "filter_series", any(array is not None for array in out))
    totals = cupy.empty((count, Total.END))
    launch(launch.blocks(count, False), *inputs[:-1], totals, seams, *out, count, flag=flag)
    return totals


def backward(
    layout: Layout,
    inputs: Inputs,
    out: Outputs | None,
    seams: Array | None,
    flag: int | None,
    longest: int,
) -> tuple[Array, Array]:
    count, is_gradient = len(inputs.tasks), out is None
    launch = launch_for(layout, "smooth_series", is_gradient)
    blocks, span = _spans(layout, launch, count, max(longest, 1), is_gradient)
    counts = 1 + span * layout.n_channels, max(longest - 1, 0) // span
    records, checkpoints = (
        cupy.empty((blocks * launch.threads, own, words))
        for own, words in zip(counts, _words(layout, is_gradient), strict=True)
    )
    totals = cupy.zeros((count, Total.END + layout.n_fixed * is_gradient))
    varies = is_gradient and inputs.varying is not None
    varying_slopes = cupy.empty(inputs.varying.shape) if varies else None  # type: ignore[union-attr]
    launch(
        blocks,
        *(*inputs, totals, seams, *(out or Outputs())[:2], varying_slopes, records, checkpoints),
        *(count, span, checkpoints.shape[1]),
        flag=flag,
    )
    return totals, varying_slopes


def _words(layout: Layout, is_gradient: bool) -> tuple[int, int]:
    """Trail::kWidth and Snapshot::kWidth."""
    size, is_lone = layout.size, _threads(layout) == 1
    rows, entries = (size, size * (size + 1) // 2) if is_lone else (1, size)
    snapshot = entries + rows * (size + 5)
    return 2 + rows + snapshot * layout.needs_states(is_gradient), snapshot


def _spans(
    layout: Layout, launch: _Launch, count: int, longest: int, is_gradient: bool
) -> tuple[int, int]:
    """The blocks to launch, and the steps between checkpoints.

    Whole series are recorded if there is room. Next best is a span whose records stay in the cache.
    The least memory is taken when records and checkpoints have equal shares.
    """
    record_words, checkpoint_words = _words(layout, is_gradient)
    step_words, blocks = record_words * layout.n_channels, launch.blocks(count, True)

    def block_bytes(span: int) -> int:
        words = span * step_words + (longest - 1) // span * checkpoint_words
        return 8 * launch.threads * words

    budget = memory.scratch_bytes(blocks * block_bytes(longest))
    for span in longest, min(ceil_div(_RECORDS_IN_CACHE, layout.n_channels), longest):
        if blocks * block_bytes(span) <= budget:
            return blocks, span
    span = min(max(math.isqrt(longest * checkpoint_words // step_words), 1), longest)
    return min(blocks, max(budget // block_bytes(span), 1)), span


def compare_seams(layout: Layout, tasks: Array, seams: Array, totals: Array) -> None:
    sizes = len(tasks), seams.shape[1], layout.size, totals.shape[1]
    _SEAMS("compare_seams")(ceil_div(len(tasks), _BLOCK), _BLOCK, tasks, seams, totals, *sizes)
