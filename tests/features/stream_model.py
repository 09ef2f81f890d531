"""A model of CUDA's streams, events and caching allocator, on the CPU.

Work is queued, and runs only when the host or another stream has to wait for it: as late as is
legal. Memory that Python drops goes back to its own stream at once, unless another has guarded it:
as early as is legal. An operation that then meets unwritten, reused or unpinned memory is a Hazard.
"""

import math
import sys
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_gnn.kernels.device import Device

# The arguments that some kernel writes.
WRITTEN = {
    "starts",
    "degrees",
    "counts",
    "positions",
    "neighbors",
    "marks",
    "labels",
    "extended",
}
WRITTEN |= {"turns", "ordered", "places", "out"}


class Hazard(Exception):
    pass


@dataclass(eq=False)
class Stream:
    queue: list = field(default_factory=list)
    done: int = 0

    def run_to(self, count):
        while self.done < count:
            self.done += 1
            self.queue[self.done - 1]()


@dataclass(eq=False)
class Allocation:
    memory: np.ndarray
    stream: Stream
    guards: set = field(default_factory=set)
    writes: dict = field(default_factory=dict)  # by stream: the last write's place in its queue
    dropped: bool = False


class StreamModel(Device):
    """`ignored` is the (file, line) of a wait or guard that is to have no effect."""

    def __init__(self, ignored=None):
        super().__init__(torch.device("cpu"))
        self.ignored, self.sites, self.host_waits = ignored, set(), []
        self.compute = Stream()
        self.streams = [self.compute]
        self.allocations, self.host_blocks, self.registered = {}, {}, {}
        self.lock, self.local = threading.RLock(), threading.local()

    @property
    def current(self):
        return getattr(self.local, "stream", None) or self.compute

    def empty(self, shape, dtype):
        memory = np.zeros(math.prod(shape) * dtype.itemsize + 8, np.uint8)
        allocation = self.allocations[memory.ctypes.data] = Allocation(memory, self.current)
        loan = np.frombuffer(memoryview(memory), np.uint8)
        weakref.finalize(loan, setattr, allocation, "dropped", True)
        with _disable_current_modes():
            return torch.from_numpy(loan)[:-8].view(dtype).view(tuple(shape))

    def pinned(self, shape, dtype):
        with _disable_current_modes():
            block = torch.zeros(tuple(shape), dtype=dtype)
        self.host_blocks[block.untyped_storage().data_ptr()] = block
        return block

    def holds(self, tensor):
        return not tensor.is_meta and tensor.untyped_storage().data_ptr() in self.allocations

    def is_pinned(self, tensor):
        inside = any(0 <= tensor.data_ptr() - a < size for a, size in self.registered.items())
        return inside or tensor.untyped_storage().data_ptr() in self.host_blocks

    def register(self, address, size, read_only):
        assert address not in self.registered
        self.registered[address] = size

    def unregister(self, address):
        del self.registered[address]

    def free_bytes(self):
        return 1 << 30

    def multiprocessors(self):
        return 4

    def new_stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextmanager
    def use(self, stream):
        before, self.local.stream = self.current, stream or self.current
        try:
            with Deferring(self):
                yield
        finally:
            self.local.stream = before

    def record(self):
        return self.current, len(self.current.queue)

    def wait(self, event):
        if self.counts():
            self.enqueue(lambda: event[0].run_to(event[1]))

    def block_until(self, event):
        if self.counts():
            self.host_waits.append(threading.current_thread().name)
            self.run([event])

    def guard(self, tensor):
        if self.counts():
            self.allocations[tensor.untyped_storage().data_ptr()].guards.add(self.current)

    def drain(self):
        if self.counts():
            self.finish()

    def finish(self):
        self.run([(stream, len(stream.queue)) for stream in self.streams])

    def counts(self):
        caller = sys._getframe(2)
        self.sites.add(site := (caller.f_code.co_filename, caller.f_lineno))
        return site != self.ignored

    def run(self, events):
        with self.lock, _disable_current_modes():
            for stream, count in events:
                stream.run_to(count)

    def launch(self, kernel, grid, *args, **options):
        on_host = [t for t in args if torch.is_tensor(t) and t.numel() and not self.holds(t)]

        def work(*args):
            if not all(map(self.is_pinned, on_host)):
                raise Hazard("a kernel read host memory that is not pinned")
            kernel[grid](*args, **options)

        if all(grid):
            named = dict(zip(kernel.arg_names, args))
            written = [value for name, value in named.items() if name in WRITTEN]
            self.enqueue(work, *args, written=written, added=named.get("counters"))

    def enqueue(self, work, *args, written=(), added=None):
        """The queue holds the memory and not the tensors, as a GPU's does.

        `added` is added to atomically, which needs no order among the streams that do so.
        """
        stream, needs = self.current, []

        def raw(tensor):
            if not self.holds(tensor):
                return tensor
            allocation = self.allocations[tensor.untyped_storage().data_ptr()]
            earlier = allocation.writes.items()
            earlier = [(s, n) for s, n in earlier if tensor is not added or s is allocation.stream]
            needs.append((allocation, earlier))
            if any(tensor is t for t in written) or (
                tensor is added and stream is not allocation.stream
            ):
                allocation.writes[stream] = len(stream.queue) + 1
            alias = torch.empty(0, dtype=tensor.dtype)
            storage = torch.from_numpy(allocation.memory).untyped_storage()
            return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

        def checked():
            for allocation, before in needs:
                if any(other.done < count for other, count in before if other is not stream):
                    raise Hazard("memory was read before another stream had written it")
                foreign = stream is not allocation.stream and stream not in allocation.guards
                if allocation.dropped and foreign:
                    raise Hazard("memory was read after its own stream had reused it")
            work(*args)

        with self.lock, _disable_current_modes():
            args = tree_map_only(torch.Tensor, raw, args)
            stream.queue.append(checked)


class Deferring(TorchDispatchMode):
    """Queues torch's own operations on the model's tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        model, kwargs = self.model, kwargs or {}
        if function.is_view or not any(
            torch.is_tensor(t) and model.holds(t) for t in tree_leaves(args)
        ):
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            model.enqueue(lambda *given: function(*given, **kwargs), *args, written=args[:1])
            return args[0]
        # An operation that needs values to know its result, and so a hidden wait, fails here.
        shapes = function(
            *tree_map(_meta, args), **{k: v for k, v in kwargs.items() if k != "device"}
        )
        out = tree_map(lambda each: model.empty(each.shape, each.dtype), shapes)
        targets = tree_leaves(out)

        def work(targets, *given):
            for target, result in zip(targets, tree_leaves(function(*given, **kwargs))):
                target.copy_(result)

        model.enqueue(work, targets, *args, written=targets)
        return out


def _meta(value):
    return (
        torch.empty(value.shape, dtype=value.dtype, device="meta")
        if torch.is_tensor(value)
        else value
    )
