"""Trains in a workdir: with checkpoints, logs, and a stop on SIGTERM that loses no work."""

import contextlib
import functools
import logging
import re
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax

from spma_jax.settings.run import Settings
from spma_jax.storage import checkpoints
from spma_jax.storage.logs import PhaseLog
from spma_jax.storage.records import Json
from spma_jax.system import hosts
from spma_jax.system.environment import describe_devices, unused_gpu_warning
from spma_jax.system.errors import UsageError
from spma_jax.system.interrupts import Interrupts
from spma_jax.system.trees import named_arrays
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Job, Recorder, Snapshot, Trainer
from spma_jax.training.progress import Progress

logger = logging.getLogger(__name__)

Callback = Callable[[Json], object]

# Hosts must agree on when to save, and asking the others stalls the devices.
_STEPS_BETWEEN_POLLS = 16
_MEMORY_ADVICE = (
    "To resume, share each batch among more devices, or keep the images off them with "
    "--config.data.stream_above_gb=0. A folder of .npy files keeps them out of the host's memory "
    "too. In a new workdir, lower batch_size, model.width or anchors.per_class, or on an "
    "accelerator set precision=bfloat16."
)


class Checkpointing(Recorder):
    """Resumes a job from its checkpoint, saves it now and then, and logs its terms."""

    def __init__(
        self,
        workdir: Path,
        settings: Settings,
        interrupts: Interrupts,
        tell: Callback | None,
        job: Job,
    ) -> None:
        super().__init__()
        self._settings, self._interrupts, self._tell, self._job = settings, interrupts, tell, job
        self._folder, self._logs = (workdir / kind / job.folder for kind in ("checkpoints", "logs"))
        self._origin = checkpoints.origin_of(job.origin)

    def restore(self, fresh: Snapshot) -> Snapshot:
        if not (saved := checkpoints.latest_intact(self._folder, self._origin)):
            return fresh
        if saved.version < 3:  # GATF and SPMA saved only a part of their memory.
            saved = replace(saved, arrays=named_arrays({"memory": fresh.memory}) | saved.arrays)
        self.step, self.seconds = saved.step, saved.seconds
        return saved.as_tree(fresh)

    def __enter__(self) -> Self:
        self._log = hosts.on_all(
            lambda: PhaseLog(self._logs, self.step) if hosts.is_leader() else None
        )
        self.enter_context(self._interrupts.deferred())
        if self._log:
            self.callback(self._log.close)
        self._saved_at = time.monotonic()
        return self

    def log(self, step: int, terms: dict[str, float]) -> None:
        task = self._job.task
        if self._log and (step % self._settings.log_every == 0 or step in (1, task.steps)):
            self._log.write(step, 1 + (step - 1) // task.steps_per_epoch, terms)
            if self._tell:
                self._tell(
                    {"kind": "step", "phase": self._job.folder, "step": step, "metrics": terms}
                )

    def is_due(self, steps: range) -> bool:
        if hosts.count() > 1 and all(step % _STEPS_BETWEEN_POLLS for step in steps):
            return False
        overdue = time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds
        return hosts.any_of(overdue or self._interrupts.requested)

    def save(self, step: int, snapshot: Snapshot, seconds: float) -> None:
        if self._log:
            self._log.send()
        checkpoints.save(self._folder, step, snapshot, seconds, {"origin": self._origin})
        self.step, self._saved_at = step, time.monotonic()
        self._interrupts.check()

    def what_is_kept(self) -> str:
        return (
            f"Its checkpoint of step {self.step} is kept. " if self.step else "It saved nothing. "
        )


@dataclass(frozen=True)
class Launch:
    """The devices of one command, and its handler of signals."""

    devices: Devices
    interrupts: Interrupts

    @contextlib.contextmanager
    def trainer(
        self, workdir: Path, settings: Settings, steps: int, tell: Callback | None = None
    ) -> Iterator[Trainer]:
        with contextlib.closing(Progress(steps, silent=not hosts.is_leader())) as progress:
            progress.say(f"Running on {describe_devices()}, in {settings.precision}")
            if self.devices.hosts > 1:
                progress.say(f"Process 0 is on {socket.gethostname()}, and writes {workdir}")
            recorder = functools.partial(Checkpointing, workdir, settings, self.interrupts, tell)
            yield Trainer(self.devices, progress, recorder, settings.steps_per_dispatch)


@contextlib.contextmanager
def launched() -> Iterator[Launch]:
    devices = Devices.all()
    if devices.hosts != hosts.count():  # A TPU pod's hosts find each other's devices unasked.
        raise UsageError(
            f"the devices are on {devices.hosts} hosts, which have not been joined. Give "
            "--cluster, or from Python call jax.distributed.initialize first."
        )
    if warning := unused_gpu_warning():
        logger.warning(warning)
    interrupts = Interrupts(hosts.any_of if devices.hosts > 1 else None)
    with interrupts.installed(), advice_on_memory():
        yield Launch(devices, interrupts)


@contextlib.contextmanager
def advice_on_memory(advice: str = _MEMORY_ADVICE) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        # XLA has no dedicated exception for running out of memory.
        is_exhausted = re.match(r"RESOURCE_EXHAUSTED|INTERNAL.*Out of memory", str(error))
        if not (is_exhausted or isinstance(error, MemoryError)):
            raise
        cause = str(error).partition("\n")[0]
        raise MemoryError(f"out of memory ({cause}). {advice}") from error
