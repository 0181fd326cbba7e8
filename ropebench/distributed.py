"""The processes that torchrun started. Outside `joined`, and without torchrun, there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

from ropebench import terminal
from ropebench.errors import UsageError

# Ranks wait for one another through downloads and long passes. A lost one is noticed by torchrun, not by this.
PATIENCE = timedelta(days=1)


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Any = None
    _rounds: Iterator[int] = field(default_factory=count)

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 alone reads and writes output folders, so the machines need not share a disk."""
        return self.rank == 0

    def fresh_store(self) -> Any:
        """An empty key-value store that all ranks share. Each must ask for it at the same point."""
        from torch.distributed import PrefixStore

        return PrefixStore(str(next(self._rounds)), self.store)


world = World()


@contextmanager
def joined() -> Iterator[None]:
    """In the block, `sweep` and `train` share their work with torchrun's other processes, which call them too."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ or world.size > 1:
        yield
        return
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    # torchrun keeps its store when it restarts the processes.
    store = dist.PrefixStore(f"ropebench-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    vars(world).update(vars(World(rank, size, local_rank, local_size, store)))
    try:
        with terminal.silenced(rank > 0):
            yield
        dist.barrier()
    except _RankZeroFailed:
        raise SystemExit(2) from None
    finally:
        vars(world).update(vars(World()))
        dist.destroy_process_group()


class _RankZeroFailed(Exception):
    """Rank 0 has said why."""


def on_rank_zero[T](work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give every rank its result."""
    if world.size == 1:
        return work()
    import torch.distributed as dist

    box: list[Any] = [False, None]
    if world.is_rank_zero:
        try:
            box = [True, work()]
        except (UsageError, OSError) as error:
            # torchrun ends every process once one has failed, so the message must be out before the others stop.
            terminal.log(f"Error: {error}")
    dist.broadcast_object_list(box)
    if not box[0]:
        raise _RankZeroFailed
    return box[1]
