"""Turning a spec's patterns into files, and giving each machine its share to read."""

import re
from typing import Any

from lightning_gnn.builder.sources.files import File, join, matches
from lightning_gnn.distributed.hosts import Hosts
from lightning_gnn.errors import InputError


class FileResolver:
    """Collective. Machines may all see every file, or each have some: a file is known by name."""

    def __init__(self, base: str, hosts: Hosts) -> None:
        self.base, self._hosts = base, hosts
        self._loads = [0] * hosts.size

    def files(self, place: str, patterns: tuple[str, ...], only: str | None) -> tuple[File, ...]:
        """`only` is a regular expression for the start of a file's name."""
        found: dict[str, File] = {}
        for pattern in patterns:
            mine = matches(self.base, pattern)
            if only:
                mine = {n: v for n, v in mine.items() if re.match(only, n.rpartition("/")[2])}
            alone = self._hosts.size == 1
            everyone = self._hosts.gather({n: alone or File(v).glimpse() for n, v in mine.items()})
            if not any(everyone):
                looked = f"{File(join(self.base, pattern))}{f', named {only}' if only else ''}"
                raise InputError(
                    f"{place}: no file matches {str(File(pattern))!r} (looked for {looked}). Give "
                    "a file, a folder, or a glob such as `folder/*.parquet`, relative to the spec."
                )
            for name in sorted({name for theirs in everyone for name in theirs}):
                if name not in found:
                    reader = 0 if alone else self._reader(place, name, everyone)
                    found[name] = File(mine.get(name, join(self.base, name)), reader)
        return tuple({str(file.path): file for file in found.values()}.values())

    def array(self, place: str, name: str) -> File | None:
        """An array's file, which every machine reads a part of. None if there is no such file."""
        found = list(matches(self.base, name).values())
        location = found[0] if len(found) == 1 else None
        everyone = self._hosts.gather(location and File(location).glimpse())
        if len(set(everyone)) > 1:
            raise InputError(f"{place}: {name} is not the same on every machine. Copy it to all.")
        return File(location, self._hosts.rank) if location else None

    def _reader(self, place: str, name: str, everyone: list[dict[str, Any]]) -> int:
        holders = {rank: theirs[name] for rank, theirs in enumerate(everyone) if name in theirs}
        if len(set(holders.values())) > 1:
            raise InputError(
                f"{place}: the machines {list(holders)} have different files named {name}. Give "
                "different shards different names, and copy a changed file to all that have it."
            )
        reader = min(holders, key=self._loads.__getitem__)
        self._loads[reader] += holders[reader][0]
        return reader
