"""How the machines of a spread build find each other, before or after a Trainer has started."""

import functools
import gc
import itertools
import json
import logging
import os
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_gnn.distributed.hosts import BUILD_TIMEOUT, Hosts
from lightning_gnn.errors import InputError

log = logging.getLogger(__name__)
_JOIN_TIMEOUT = timedelta(minutes=30)
_LAUNCH = "Start it with torchrun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on every machine."
_calls = itertools.count()  # every process makes the same builds in the same order


@dataclass(frozen=True)
class Rendezvous:
    """This machine's place in a spread build, and the key-value store that the machines share."""

    rank: int
    size: int
    address: str
    port: int
    name: str

    @classmethod
    def of(cls, machines: int | None) -> "Rendezvous":
        """Read the launcher's variables. Without `machines`, their number comes from there too."""
        size = machines or _number("GROUP_WORLD_SIZE", "SLURM_NNODES")
        rank = _number("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")
        port = _number("MASTER_PORT")
        address = os.environ.get("MASTER_ADDR")
        if size is None:
            raise InputError(f"Give `spread` the number of machines, as in spread=2. {_LAUNCH}")
        if rank is None or port is None or not address or not 0 <= rank < size:
            raise InputError(f"This is not one of {size} machines of a spread build. {_LAUNCH}")
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        # Without torchrun's store, ours takes the next port and leaves that one to Lightning.
        if not _has_agent():
            port += 1
        return cls(rank, size, address, port, f"lightning_gnn/{restart}/{next(_calls)}")

    def once_per_machine(self, work: Callable[[], str]) -> str:
        """A machine's first process does the work, and its others wait for the outcome."""
        is_first_process = not _number("LOCAL_RANK", "SLURM_LOCALID")
        if is_first_process:
            log.info("Waiting for %d machines at %s:%d", self.size, self.address, self.port)
            if self.rank == 0 and not _has_agent():
                _serve(self.address, self.port)
        store = self._store()
        key = f"done/{self.rank}"
        if not is_first_process:
            store.wait([key], BUILD_TIMEOUT)
            result, failure = json.loads(store.get(key))
            if failure:
                raise InputError(failure)
            return result
        result = ""
        failure = "The build was interrupted."
        try:
            result = work()
            failure = ""
            return result
        except Exception as error:
            failure = str(error) or repr(error)
            raise
        finally:
            if _number("LOCAL_WORLD_SIZE") != 1:
                _publish(store, key, json.dumps([result, failure]))

    def join(self) -> Hosts:
        """Collective. Wait until all machines have arrived, and connect them."""
        store = self._store()
        store.set(f"here/{self.rank}", "")
        try:
            store.wait([f"here/{rank}" for rank in range(self.size)])
        except RuntimeError:
            raise InputError(
                f"Not all {self.size} machines joined the build within {_JOIN_TIMEOUT}. {_LAUNCH}"
            ) from None
        return Hosts(self.rank, self.size, store)

    def _store(self) -> Any:
        try:
            store = dist.TCPStore(self.address, self.port, timeout=_JOIN_TIMEOUT)
        except RuntimeError as error:
            raise InputError(f"Cannot reach machine 0 at {self.address}: {error}") from None
        return dist.PrefixStore(self.name, store)


def _publish(store: Any, key: str, outcome: str) -> None:
    try:
        store.set(key, outcome)
    except RuntimeError:
        return  # machine 0 has finished and gone, and its store with it


@functools.cache  # kept for good: Lightning starts a machine's other processes much later
def _serve(address: str, port: int) -> Connection:
    """Serve the store from another process, until the returned end of a pipe is closed.

    The server's thread looks up each client's name. In this process it could hold the resolver's
    lock just when the build is forked, which would then wait for that lock for ever.
    """
    ours, theirs = Pipe()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        is_server = os.fork() == 0
    if is_server:
        _run_server(address, port, theirs)
    theirs.close()
    failure = ours.recv()
    if failure:
        raise InputError(f"A spread build needs the port after MASTER_PORT: {failure}")
    return ours


def _run_server(address: str, port: int, pipe: Connection) -> NoReturn:
    try:
        gc.disable()  # the parent's objects would close descriptors that are no longer theirs
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # It must not keep the parent's end open, nor its locks on datasets.
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        try:
            store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
        except RuntimeError as error:
            pipe.send(str(error))
        else:
            pipe.send(None)
            pipe.poll(None)
            del store
    finally:
        os._exit(0)


def _has_agent() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _number(*names: str) -> int | None:
    """The value of the first of these environment variables that is set."""
    for name in names:
        value = os.environ.get(name)
        if not value:
            continue
        if not value.isdecimal():
            raise InputError(f"{name} must be a number, not {value!r}.")
        return int(value)
    return None
