"""The simulated devices: memory, streams, and the order between them.

Arithmetic runs at once. A copy is only queued, and its destination holds poison until something
waits for it.
"""

import ctypes
import itertools
import math
import threading
import weakref
from contextlib import contextmanager

import numpy as np

POISON = 0xFF  # NaN in every float format


class OutOfMemoryError(MemoryError):
    pass


class _Current(threading.local):
    def __init__(self):
        self.device, self.allocator, self.streams, self.in_use = 0, None, [], None


class State:
    version = "14.2.0"  # of CuPy

    def reset(self):
        self.lock = threading.RLock()
        self.current = _Current()
        self.clock = itertools.count(1)
        self.null_stream = Stream._at(0)
        self.allocations = weakref.WeakSet()
        self.in_flight = []
        self.capability = (9, 0)
        self.limit = math.inf
        self.peak = self.waits = 0
        self.launched, self.uploaded, self.streams_used = [], [], set()
        self.raise_linalg = self.capturing = False

    @property
    def stream(self):
        return self.current.in_use or self.null_stream

    @property
    def live(self):
        return sum(block.bytes.size for block in list(self.allocations) if not block.owner)

    def wait(self, stream=None, until=math.inf):
        self.waits += 1
        for copy in self.copies(stream, until):
            copy.finish()

    def copies(self, stream, until):
        """Those that the stream has queued or waited for by then."""
        return [
            copy
            for copy in self.in_flight
            if any(stream in (None, own) and time <= until for own, time in copy.precedes)
        ]


state = State()


class Allocation:
    def __init__(self, size, borrowed=None):
        self.owner = borrowed
        if borrowed is None and state.current.allocator:
            self.owner = state.current.allocator(size).mem
        if self.owner:
            self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.owner.ptr))
        elif state.live + size > state.limit:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        else:
            self.bytes = np.empty(size, np.uint8)
        if borrowed is None:
            self.bytes[:] = POISON
        self.device = state.current.device
        self.last_used = next(state.clock)  # pooled memory may have been in use until now
        state.allocations.add(self)
        state.peak = max(state.peak, state.live)

    def use(self):
        assert self.device == state.current.device, "the array is not on the current device"
        self.last_used = next(state.clock)
        state.streams_used.add(state.stream.ptr)


class Copy:
    def __init__(self, source, target, allocation, stream, to_device):
        if stream is not state.stream:
            assert stream._seen >= allocation.last_used, "a copy races with queued work"
        host = source if to_device else target
        for other in state.in_flight:
            assert not np.may_share_memory(host, other.host), "a host buffer is reused in flight"
        self.host, self.target, self.to_device = host, target, to_device
        self.values, self.landed = source.copy(), False
        self.precedes = [(stream, next(state.clock))]  # each stream's work from that time on
        target.view(np.uint8)[...] = POISON
        state.in_flight.append(self)

    def land(self):
        if not self.landed:
            self.target[...], self.landed = self.values, True

    def finish(self):
        if self.to_device:
            assert self.host.tobytes() == self.values.tobytes(), "a buffer was refilled in flight"
        self.land()
        state.in_flight.remove(self)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self._seen = id(self), 0

    @classmethod
    def _at(cls, pointer):
        stream = cls()
        stream.ptr = pointer
        return stream

    @classmethod
    def from_external(cls, obj):
        version, pointer = obj.__cuda_stream__()
        assert version == 0
        return cls._at(pointer)

    def __enter__(self):
        state.current.streams.append(self)
        return self.use()

    def __exit__(self, *error):
        """As CuPy does, go back to the last stream that was entered, not to the last in use."""
        state.current.streams.pop()
        state.current.in_use = state.current.streams[-1] if state.current.streams else None

    def use(self):
        state.current.in_use = self
        return self

    def is_capturing(self):
        return state.capturing

    def record(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self._seen = max(self._seen, event._time)
        for copy in state.copies(event._stream, event._time):
            if copy.to_device:
                copy.land()
                copy.precedes.append((self, next(state.clock)))

    def synchronize(self):
        state.wait(self)


def ExternalStream(ptr, device_id=-1):
    return Stream._at(ptr)


class Event:
    def __init__(self, disable_timing=False):
        self._stream = self._time = None

    def record(self, stream=None):
        self._stream, self._time = stream or state.stream, next(state.clock)

    def synchronize(self):
        state.wait(self._stream, self._time)


class Device:
    def __init__(self, device=None):
        self.id = state.current.device if device is None else device

    def __enter__(self):
        self._before, state.current.device = state.current.device, self.id
        return self

    def __exit__(self, *error):
        state.current.device = self._before

    def synchronize(self):
        state.wait()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self._owner = ptr, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


@contextmanager
def using_allocator(allocator=None):
    before, state.current.allocator = state.current.allocator, allocator
    try:
        yield
    finally:
        state.current.allocator = before
