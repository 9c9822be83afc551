"""Sets up a launch: its devices, signal handling, progress bar and out-of-memory advice."""

import contextlib
import logging
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from spma_jax.experiment.listeners import Callback
from spma_jax.settings.run import Settings
from spma_jax.storage.workdir import Workdir
from spma_jax.system import hosts
from spma_jax.system.environment import describe_devices, unused_gpu_warning
from spma_jax.system.errors import UsageError
from spma_jax.system.interrupts import Interrupts
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trainer
from spma_jax.training.progress import Progress

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = (
    "To resume, share each batch among more devices, or keep the images off them with "
    "--config.data.stream_above_gb=0. A folder of .npy files keeps them out of the host's memory "
    "too. In a new workdir, lower batch_size, model.width or anchors.per_class, or on an "
    "accelerator set precision=bfloat16."
)


@dataclass(frozen=True)
class Launch:
    devices: Devices
    interrupts: Interrupts

    @contextlib.contextmanager
    def trainer(
        self, folder: Workdir, settings: Settings, steps: int, tell: Callback | None = None
    ) -> Iterator[Trainer]:
        with contextlib.closing(Progress(steps, silent=not hosts.is_leader())) as progress:
            progress.say(f"Running on {describe_devices()}, in {settings.precision}")
            if self.devices.hosts > 1:
                progress.say(f"Process 0 is on {socket.gethostname()}, and writes {folder.path}")
            intervals = settings.checkpoint_seconds, settings.log_every, settings.steps_per_dispatch
            yield Trainer(folder.path, self.devices, progress, self.interrupts, *intervals, tell)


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
    with interrupts.installed(), _advice_on_memory():
        yield Launch(devices, interrupts)


@contextlib.contextmanager
def _advice_on_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        # XLA has no dedicated exception for running out of memory.
        is_exhausted = re.match(r"RESOURCE_EXHAUSTED|INTERNAL.*Out of memory", str(error))
        if not (is_exhausted or isinstance(error, MemoryError)):
            raise
        cause = str(error).partition("\n")[0]
        raise MemoryError(f"out of memory ({cause}). {_MEMORY_ADVICE}") from error
