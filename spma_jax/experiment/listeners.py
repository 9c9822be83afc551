"""Hands a run's figures, as they come, to a user's function and to Weights & Biases."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from spma_jax.model.learning.recording import Callback
from spma_jax.settings.run import Settings
from spma_jax.storage.records import Json
from spma_jax.system import files, hosts
from spma_jax.system.errors import UsageError


def require_wandb(settings: Settings) -> None:
    if settings.wandb_project:
        try:
            import wandb  # noqa: F401
        except ImportError as error:
            raise UsageError(
                'wandb_project needs the wandb extra: pip install ".[wandb]"'
            ) from error


@contextlib.contextmanager
def listening(settings: Settings, workdir: Path, callback: Callback | None) -> Iterator[Callback]:
    """Yields a function that hands an event to every listener. Only process 0 has any."""
    listeners = [callback] if callback and hosts.is_leader() else []

    def tell(event: Json) -> None:
        for listener in listeners:
            listener(event)

    with contextlib.ExitStack() as stack:
        if settings.wandb_project:
            listeners += hosts.on_all(lambda: _wandb(settings, workdir, stack))
        yield tell


def _wandb(settings: Settings, workdir: Path, stack: contextlib.ExitStack) -> list[Callback]:
    """Starts a W&B run for the launch, in which each phase has its own axis of steps."""
    if not hosts.is_leader():
        return []
    import wandb

    local = Path() if files.is_remote(workdir) else workdir
    name = workdir.name or workdir.absolute().name
    options: Json = {"name": name, "dir": os.environ.get("WANDB_DIR", local)}
    if wandb.run is not None:  # WANDB_RUN_ID and WANDB_RESUME are meant for the caller's run.
        options |= {"id": uuid.uuid4().hex[:8], "resume": "allow"}
    try:
        run = wandb.init(
            project=settings.wandb_project,
            config=dataclasses.asdict(settings),
            reinit="create_new",  # Beside any run of the caller's, which stays `wandb.run`.
            **options,
        )
    except wandb.Error as error:
        raise UsageError(f"cannot start Weights & Biases: {error}") from error

    def finish(kind: type[BaseException] | None, *_: object) -> None:
        # An interrupted launch has saved its work, for the next one to resume.
        has_failed = kind is not None and not issubclass(kind, KeyboardInterrupt)
        run.finish(exit_code=int(has_failed))

    stack.push(finish)
    phases: set[str] = set()

    def log(event: Json) -> None:
        prefix = (
            event["phase"] if event["kind"] == "step" else f"seed{event['seed']}/{event['method']}"
        )
        values = event["metrics"] | ({"step": event["step"]} if event["kind"] == "step" else {})
        if event["kind"] == "step" and prefix not in phases:
            phases.add(prefix)
            run.define_metric(f"{prefix}/*", step_metric=f"{prefix}/step")
        run.log({f"{prefix}/{name}": value for name, value in values.items()})

    return [log]
