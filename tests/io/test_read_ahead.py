"""Parts decoded side by side."""

import threading
import time

import pytest

from gpupca.io import read_ahead
from gpupca.io.read_ahead import in_order


def test_items_come_in_order_however_long_each_takes(rng):
    def part(number, pauses):
        for at, pause in enumerate(pauses):
            time.sleep(pause)
            yield number, at

    pauses = [rng.random(count) / 500 for count in rng.integers(0, 5, 40)]
    found = in_order((part(*pair) for pair in enumerate(pauses)), 4, lambda _: 1)
    assert list(found) == [(n, at) for n, own in enumerate(pauses) for at in range(len(own))]


def test_parts_are_decoded_at_the_same_time():
    all_here = threading.Barrier(3, timeout=30)

    def part():
        yield all_here.wait()

    assert sorted(in_order([part(), part(), part()], 3, lambda _: 1)) == [0, 1, 2]


@pytest.mark.parametrize("late", ["a part", "the listing"])
def test_an_error_waits_its_turn(late):
    has_failed = threading.Event()

    def fail():
        has_failed.set()
        raise ValueError("second")
        yield

    def slow():
        yield 1
        assert has_failed.wait(30)
        raise ValueError("first")

    def parts():
        yield slow()
        yield from [fail()] if late == "a part" else fail()

    items = in_order(parts(), 2, lambda _: 1)
    assert next(items) == 1
    with pytest.raises(ValueError, match="first"):
        next(items)


def test_a_slow_caller_bounds_what_is_held_and_a_dropped_stream_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(read_ahead, "BYTES_A_WORKER", 5)
    made, threads = [], threading.active_count()

    def part():
        while len(made) < 1000:
            made.append(1)
            yield 1

    items = in_order((part() for _ in range(50)), 4, lambda _: 1)
    for taken in range(1, 30):
        next(items)
        time.sleep(0.002)
        assert len(made) - taken <= 4 * 5 + 4 + read_ahead.FIRST_PART_ITEMS
    del items
    assert threading.active_count() == threads
