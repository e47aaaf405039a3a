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
    blocks, span, record_words = _spans(layout, launch, count, max(longest, 1), is_gradient)
    records = cupy.empty((1 + span * layout.n_channels, record_words, blocks * launch.threads))
    most_spans = ceil_div(longest, span)
    checkpoints = cupy.empty((blocks * launch.groups, max(most_spans - 1, 1), layout.state_width))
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


def _spans(
    layout: Layout, launch: _Launch, count: int, longest: int, is_gradient: bool
) -> tuple[int, int, int]:
    """The blocks to launch, the steps between checkpoints, and the words of Trail::kWidth.

    Whole series are recorded if there is room. Otherwise records and checkpoints get equal shares.
    """
    size, rows = layout.size, layout.size if _threads(layout) == 1 else 1
    words = 2 + rows + layout.needs_states(is_gradient) * (1 + rows * (2 * size + 4))
    step_bytes = 8 * words * layout.n_channels * launch.threads
    checkpoint_bytes, blocks = 8 * layout.state_width * launch.groups, launch.blocks(count, True)
    budget = memory.scratch_bytes(blocks * longest * step_bytes)
    if blocks * longest * step_bytes <= budget:
        return blocks, longest, words
    span = min(max(math.isqrt(longest * checkpoint_bytes // step_bytes), 1), longest)
    block_bytes = span * step_bytes + ceil_div(longest, span) * checkpoint_bytes
    return min(blocks, max(budget // block_bytes, 1)), span, words


def compare_seams(layout: Layout, tasks: Array, seams: Array, totals: Array) -> None:
    sizes = len(tasks), seams.shape[1], layout.size, totals.shape[1]
    _SEAMS("compare_seams")(ceil_div(len(tasks), _BLOCK), _BLOCK, tasks, seams, totals, *sizes)
