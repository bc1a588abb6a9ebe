"""The output folders of a run's ranks, and the choice of the checkpoint that all resume from.

Ranks may share an output folder. The lowest rank of each folder is its writer. Every folder gets
complete checkpoints, so any one of them is enough to resume the run.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer.checkpoint import storage
from trainer.checkpoint.metadata import Record
from trainer.checkpoint.storage import Checkpoint, Damaged
from trainer.distributed.collectives import Ranks
from trainer.utils import log
from trainer.utils.errors import writing
from trainer.utils.files import Locked, digest, exclusive, replacing

_CHOOSING = "choosing a checkpoint"


class CheckpointId(NamedTuple):
    """Identifies a checkpoint across output folders."""

    step: int
    identity: str
    disks: str
    """The names of the folders that it was written to, separated by spaces."""

    @staticmethod
    def of(record: Record) -> "CheckpointId":
        # The records that ranks write at one step differ in their paths and devices.
        identity = record.written_by.get("start") or digest(asdict(record))
        return CheckpointId(record.step, identity, " ".join(record.written_by.get("disks", ())))


def choose(holdings: Sequence[tuple[str, Sequence[CheckpointId]]]) -> CheckpointId | None:
    """Pick the newest checkpoint that every folder holds, or else the newest in any folder.

    `holdings` has each folder's name and checkpoints. A folder that is empty, or was absent when a
    checkpoint was written, does not set the run back.
    """
    newest_first = sorted((one for _, held in holdings for one in held), key=lambda one: -one.step)
    for one in dict.fromkeys(newest_first):
        meant_for = set(one.disks.split())
        if all(one in held for name, held in holdings if held and name in meant_for):
            return one
    return next(iter(newest_first), None)


@dataclass(frozen=True)
class Resumed:
    saved: Checkpoint
    """The checkpoint to resume from. Only the rank `source` is sure to have its files."""
    source: int
    lacking: Sequence[int] = ()
    """The ranks that write to a folder which lacks this checkpoint."""


class OutputFolders:
    """Saves and restores checkpoints across all ranks. Every rank must call each method."""

    def __init__(self, ranks: Ranks, output: Path, writers: Mapping[int, str], start: str) -> None:
        """`writers` maps each writer's rank to the name of its folder."""
        self.ranks, self._output, self._writers = ranks, output, writers
        self.is_writer = ranks.rank in writers
        """Whether this rank writes to its output folder."""
        self.written_by = {"start": start, "ranks": ranks.size, "disks": list(writers.values())}
        self._intact: dict[CheckpointId, Checkpoint] = {}

    def announce(self, backend: str) -> None:
        folders = log.count(len(self._writers), "output folder")
        self.ranks.notice(
            f"ranks: {self.ranks.size} on {backend}, with {folders}; this is rank {self.ranks.rank}"
        )

    @contextmanager
    def writers_first(self, doing: str) -> Iterator[None]:
        """Run the block on the writers, and then on the other ranks, which reuse their files."""
        if not self.is_writer:
            self.ranks.barrier(doing)
        yield
        if self.is_writer:
            self.ranks.barrier(doing)

    def newest(self, check: Callable[[Checkpoint], None]) -> Resumed | None:
        """Agree on a checkpoint to resume from. `check` raises for one from another run."""
        faults: list[str] = []
        # Checking the tensors is slow, so it waits until a checkpoint is chosen.
        for path in storage.folders(self._output) if self.is_writer else ():
            if candidate := self._read(path, faults, needed=()):
                self._intact[CheckpointId.of(candidate.record)] = candidate
        if self._intact:
            check(self._intact[max(self._intact)])
        while True:
            gathered = self.ranks.gather([list(self._intact), faults], _CHOOSING)
            holdings = [[CheckpointId(*one) for one in held] for held, _ in gathered]
            chosen = choose([(name, holdings[rank]) for rank, name in self._writers.items()])
            if chosen is None:
                if found := [fault for _, theirs in gathered for fault in theirs]:
                    raise storage.no_intact_checkpoint("the run", found)
                return None
            own = self._intact.get(chosen)
            if damaged := bool(own and not self._read(own.folder, faults)):
                del self._intact[chosen]
            if not any(self.ranks.gather(damaged, _CHOOSING)):
                break
        holders = [rank for rank, held in enumerate(holdings) if chosen in held]
        described = [str(own.folder), asdict(own.record)] if own else None
        folder, record = self.ranks.gather(described, _CHOOSING)[holders[0]]
        check(saved := Checkpoint(Path(folder), Record(**record)))
        if faults and storage.folders(self._output)[-1].name != saved.folder.name:
            log.notice(f"falling back to {saved.folder}")
        if (last := max(one.step for held in holdings for one in held)) > chosen.step:
            log.notice(f"step {last} is not in every output folder; falling back to {chosen.step}")
        return Resumed(saved, holders[0], [rank for rank in self._writers if rank not in holders])

    def _read(self, folder: Path, faults: list[str], **options: Any) -> Checkpoint | None:
        """Read a checkpoint, or report its damage and add that to `faults`."""
        try:
            return storage.read(folder, **options)
        except Damaged as damage:
            log.notice(damage.cause)
            where = f"rank {self.ranks.rank}: " if self.ranks.has_peers else ""
            faults.append(where + damage.cause)
            return None

    def clear_after(self, resumed: Resumed) -> None:
        """Set aside the checkpoints of the steps that are about to be trained again."""
        if self.is_writer:
            step = resumed.saved.record.step - (self.ranks.rank in resumed.lacking)
            intact = [saved.folder for saved in self._intact.values()]
            storage.set_aside_after(self._output, step, intact)

    def replicate(
        self, resumed: Resumed, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]
    ) -> None:
        """Copy the checkpoint and its metrics to every folder that lacks it."""
        path, history = self._output / "metrics.jsonl", b""
        if self.ranks.rank == resumed.source and path.exists():
            history = path.read_bytes()
        history = self.ranks.broadcast_bytes(history, resumed.source, "copying the metrics")
        if self.ranks.rank in resumed.lacking:
            with writing(path, "the same command tries again"), replacing(path) as scratch:
                scratch.write_bytes(history)
            folder = storage.write(self._output, resumed.saved.record, weights, optimizer_state)
            log.notice(f"copied {folder} from rank {resumed.source}")
        self.ranks.barrier("copying a checkpoint")

    def save(
        self,
        record: Record,
        weights: dict[str, Tensor],
        optimizer_state: dict[str, Tensor],
        keep: int,
    ) -> Path:
        if self.is_writer:
            storage.write(self._output, record, weights, optimizer_state)
        # Until every folder has the new checkpoint, the run may need an old one to resume.
        self.ranks.barrier("saving a checkpoint")
        if self.is_writer:
            storage.prune(self._output, keep)
        return storage.folder_of(self._output, record.step)


@contextmanager
def claimed(output: Path, ranks: Ranks) -> Iterator[OutputFolders]:
    """Lock every rank's output folder, and find out which ranks share one.

    The lock file's first word is the folder's permanent name. The rank that gets the lock appends
    a random token for a moment, and the ranks that can read that token share the folder.
    """
    lock, token, doing = output / ".lock", uuid.uuid4().hex, "locking the output"
    if not ranks.has_peers:
        # Nothing is shared, so the file is left alone: an SMB share refuses I/O on a locked file.
        with exclusive(lock, output):
            yield OutputFolders(ranks, output, {0: ""}, token)
        return
    with ExitStack() as locked:
        with ExitStack() as marked:
            with suppress(Locked), writing(lock, "the same command tries again"):
                locked.enter_context(exclusive(lock, output))
                before = lock.read_bytes() or token[:8].encode()
                marked.callback(os.truncate, lock, len(before))
                lock.write_bytes(before + f" {token}".encode())
            tokens = ranks.gather(token, doing)
            words = lock.read_text(errors="replace").split(" ")
            marks = ranks.gather([words[0], words[-1]], doing)
        for rank, path in enumerate(ranks.gather(str(output), doing)):
            if marks[rank][1] not in tokens:
                cause = f"rank {rank}: another trainer is writing to {path}"
                raise Locked(cause, "stop it, or choose another --output")
        writers = {marks.index(mark): mark[0] for mark in marks}
        log.quiet(ranks.rank_env.local_rank > 0 and ranks.rank not in writers)
        yield OutputFolders(ranks, output, writers, tokens[0])
        # The rank with the lock need not be the writer, which may still be exporting.
        ranks.barrier("exporting the drafter")
