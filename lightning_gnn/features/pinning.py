"""Host arrays that kernels read directly. Each is pinned once per process, whoever asks."""

import mmap
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_gnn.kernels.device import Device

# Smaller arrays may come from malloc's heap, where two can share a page. They are copied.
_IN_PLACE_BYTES = 1 << 25
_COMPARED_BYTES = 1 << 26


@dataclass
class Pin:
    tensor: Tensor  # the array's contents, at a pinned address
    address: int | None  # of our registration, if there is one to undo
    shared: bool  # whether all processes on the machine share this memory
    users: int = 0


_pins: dict[tuple[int, int], Pin] = {}
_lock = threading.RLock()  # the garbage collector may unpin in the middle of a pin


def pin(device: Device, tensor: Tensor, file: Path | None, may_copy: bool = True) -> Pin:
    """Raises OSError if the driver refuses. `file` is where the tensor is mapped from, if it is.

    A file that cannot be pinned as a shared map becomes this process's own, if it `may_copy`.
    """
    key = (tensor.data_ptr(), tensor.nbytes)
    with _lock:
        if key not in _pins:
            _pins[key] = _register(device, tensor, file, may_copy)
        _pins[key].users += 1
        return _pins[key]


def unpin(device: Device, tensor: Tensor) -> None:
    """Undo one `pin`. No queued kernel may still read the tensor."""
    key = (tensor.data_ptr(), tensor.nbytes)
    with _lock:
        _pins[key].users -= 1
        if _pins[key].users:
            return
        pinned = _pins.pop(key)  # this reference keeps the memory mapped until it is unregistered
        if pinned.address:
            device.unregister(pinned.address)


def _register(device: Device, tensor: Tensor, file: Path | None, may_copy: bool) -> Pin:
    if file:
        # Pinning the dataset's copy-on-write map would copy each page into this process. A shared,
        # read-only map stays in the page cache, but not every driver accepts one.
        with file.open("rb") as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that torch has no read-only tensors
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            whole = torch.frombuffer(data, dtype=torch.uint8)
        stored = whole[-tensor.nbytes :]
        ours = tensor.view(-1).view(torch.uint8)
        # The file lacks any edit that the user has made in this process.
        if all(map(torch.equal, stored.split(_COMPARED_BYTES), ours.split(_COMPARED_BYTES))):
            with suppress(OSError):
                device.register(whole.data_ptr(), len(whole), read_only=True)
                rows = stored.view(tensor.dtype).view(tensor.shape)
                return Pin(rows, whole.data_ptr(), shared=True)
        if not may_copy:
            raise OSError("it cannot be shared, and a copy for each rank would not fit")
    elif device.is_pinned(tensor):
        return Pin(tensor, None, shared=False)
    elif tensor.nbytes < _IN_PLACE_BYTES:
        return Pin(device.pinned(tensor.shape, tensor.dtype).copy_(tensor), None, shared=False)
    device.register(tensor.data_ptr(), tensor.nbytes, read_only=False)
    return Pin(tensor, tensor.data_ptr(), shared=False)
