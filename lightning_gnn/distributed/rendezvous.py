"""How the machines of a spread build find each other, before or after a Trainer has started."""

import functools
import itertools
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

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
def _serve(address: str, port: int) -> Any:
    try:
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
    except RuntimeError as error:
        raise InputError(f"A spread build needs the port after MASTER_PORT: {error}") from None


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
