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

from lightning_gnn.distributed.hosts import PATIENCE, Hosts
from lightning_gnn.errors import InputError

log = logging.getLogger(__name__)
_ARRIVAL = timedelta(minutes=30)
_LAUNCH = "Start it with torchrun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on every machine."
_calls = itertools.count()  # every process makes the same builds in the same order


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    size: int
    address: str
    port: int
    name: str

    @classmethod
    def of(cls, machines: int | None) -> "Rendezvous":
        """From the launcher's variables. `machines` may be left to it."""
        size = machines or _number("GROUP_WORLD_SIZE", "SLURM_NNODES")
        rank, port = _number("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"), _number("MASTER_PORT")
        address = os.environ.get("MASTER_ADDR")
        if size is None:
            raise InputError(f"Give `spread` the number of machines, as in spread=2. {_LAUNCH}")
        if rank is None or port is None or not address or not 0 <= rank < size:
            raise InputError(f"This is not one of {size} machines of a spread build. {_LAUNCH}")
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        # Without torchrun's store, ours takes the next port and leaves that one to Lightning.
        port += not _has_agent()
        return cls(rank, size, address, port, f"lightning_gnn/{restart}/{next(_calls)}")

    def once_per_machine(self, work: Callable[[], str]) -> str:
        """A machine's first process does the work, and its others wait for the outcome."""
        leads = not _number("LOCAL_RANK", "SLURM_LOCALID")
        if leads:
            log.info("Rendezvous %d machines at %s:%d", self.size, self.address, self.port)
        if leads and not self.rank and not _has_agent():
            _serve(self.address, self.port)
        store, key = self._store(), f"done/{self.rank}"
        if not leads:
            store.wait([key], PATIENCE)
            result, failure = json.loads(store.get(key))
            if failure:
                raise InputError(failure)
            return result
        result, failure = "", "The build was interrupted."
        try:
            result, failure = work(), ""
            return result
        except Exception as error:
            failure = str(error) or repr(error)
            raise
        finally:
            if _number("LOCAL_WORLD_SIZE") != 1:
                _tell(store, key, json.dumps([result, failure]))

    def join(self) -> Hosts:
        """Collective."""
        store = self._store()
        store.set(f"here/{self.rank}", "")
        try:
            store.wait([f"here/{rank}" for rank in range(self.size)])
        except RuntimeError:
            raise InputError(
                f"Not all {self.size} machines joined the build within {_ARRIVAL}. {_LAUNCH}"
            ) from None
        return Hosts(self.rank, self.size, store)

    def _store(self) -> Any:
        try:
            store = dist.TCPStore(self.address, self.port, timeout=_ARRIVAL)
        except RuntimeError as error:
            raise InputError(f"Cannot reach machine 0 at {self.address}: {error}") from None
        return dist.PrefixStore(self.name, store)


def _tell(store: Any, key: str, outcome: str) -> None:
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
    for name in filter(os.environ.get, names):
        if not os.environ[name].isdecimal():
            raise InputError(f"{name} must be a number, not {os.environ[name]!r}.")
        return int(os.environ[name])
    return None
