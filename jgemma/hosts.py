"""Several processes that run one program. With one process, each of these is trivial."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgemma.errors import JGemmaError
from jgemma.pools import Crew


def join(hosts: str) -> None:
    """`"auto"` on a TPU pod or under Slurm, and otherwise `"ADDRESS:PORT,COUNT,INDEX"`."""
    try:
        if hosts == "auto":
            return jax.distributed.initialize()
        address, count, index = hosts.split(",")
        # Left alone, JAX's coordinator would listen on every interface.
        jax.distributed.initialize(
            address, int(count), int(index), coordinator_bind_address=address
        )
    except ValueError as error:
        raise JGemmaError(
            f"Cannot join the hosts {hosts!r} ({error}). Give auto, or ADDRESS:PORT,COUNT,INDEX."
        ) from None


def leads() -> bool:
    """Whether this is the process that logs and writes."""
    return jax.process_index() == 0


def everyones(value: int) -> list[int]:
    """Each process's number, which is below 2^64. All of them must ask."""
    if jax.process_count() == 1:
        return [value]
    halves = multihost_utils.process_allgather(np.array([value], np.uint64).view(np.uint32))
    return np.ascontiguousarray(halves).view(np.uint64).ravel().tolist()


def crew() -> Crew:
    return Crew(jax.process_index(), jax.process_count(), _exchange)


def _exchange(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    ours = pickle.dumps(value)
    size = 1 << max(everyones(len(ours))).bit_length()  # Each size is a program to compile.
    everyone = multihost_utils.process_allgather(np.frombuffer(ours.ljust(size), np.uint8))
    return [pickle.loads(row.tobytes()) for row in everyone]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Every process leaves this block at once, and with an error if any had one."""
    try:
        yield
    except Exception:
        everyones(True)
        raise
    if any(failed := everyones(False)):
        raise JGemmaError(f"Host {failed.index(True)} stopped, and its log says why.")


def everywhere(x: Any) -> Any:
    """An array that every host holds whole."""
    is_here = not isinstance(x, jax.Array) or x.is_fully_addressable
    return x if is_here else multihost_utils.process_allgather(x, tiled=True)


def whole(tree: Any) -> Any:
    """The tree with no array that lies partly on other hosts. Only the leader's has the values."""

    def gather(x: Any) -> Any:
        values = everywhere(x)
        return values if leads() or values is x else None

    return jax.tree.map(gather, tree)
