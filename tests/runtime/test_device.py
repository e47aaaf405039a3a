"""What plans make of the cards that people own. The figures are those of NVIDIA's data sheets."""

import numpy as np
import pytest

from gpustats._runtime.arrays import FLOAT32, FLOAT64
from gpustats._runtime.device import Card, current_card


def card(capability, multiprocessors, gigahertz, slowdown64):
    attributes = {
        "MultiProcessorCount": multiprocessors,
        "ClockRate": round(gigahertz * 1e6),
        "MaxThreadsPerMultiProcessor": 2048,
        "MaxSharedMemoryPerBlockOptin": 64 * 1024,
        "SingleToDoublePrecisionPerfRatio": slowdown64,
    }
    return Card.of("", capability, attributes)


H100_TFLOPS = np.array([66.9, 33.5])
# With their TFLOP/s in float32 and float64, and whether float64 tensor cores are worth using.
CARDS = {
    "H100": (card((9, 0), 132, 1.98, 2), H100_TFLOPS, True),
    "A100": (card((8, 0), 108, 1.41, 2), [19.5, 9.7], True),
    "V100": (card((7, 0), 80, 1.53, 2), [15.7, 7.8], False),
    "T4": (card((7, 5), 40, 1.59, 32), [8.1, 8.1 / 32], False),
    "RTX 3090": (card((8, 6), 82, 1.695, 64), [35.6, 35.6 / 64], False),
}


@pytest.mark.parametrize("name", CARDS)
def test_a_launch_gets_the_work_that_takes_as_long_as_on_an_h100(name):
    own, tflops, fast_float64 = CARDS[name]
    found = [own.scaled(1e12, dtype) for dtype in (FLOAT32, FLOAT64)]
    assert found == pytest.approx(1e12 * (tflops / H100_TFLOPS), rel=0.02)
    assert own.fast_float64 == fast_float64


def test_float64_tensor_cores_go_by_the_reported_ratio_and_not_the_generation():
    assert not card((10, 0), 148, 2, 64).fast_float64 and card((10, 3), 148, 2, 2).fast_float64


def test_a_part_of_a_card_is_slower_only_for_work_that_would_fill_the_whole():
    whole, part = CARDS["A100"][0], card((8, 0), 14, 1.41, 2)
    assert part.scaled(1e12, FLOAT64) == pytest.approx(whole.scaled(1e12, FLOAT64) * 14 / 108)
    assert part.scaled_in_turn(1e9, FLOAT64) == pytest.approx(whole.scaled_in_turn(1e9, FLOAT64))


def test_the_card_in_use_reports_all_that_plans_need(cupy):
    own = current_card()
    assert 0 < own.speed32 <= 1 and 0 < own.speed64 <= 1 and own.warps in (32, 48, 64)
    assert own.shared_bytes >= 48 * 1024 > 0 < own.multiprocessors
