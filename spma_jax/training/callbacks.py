"""Hands a run's figures, as they come, to a user's function and to Weights & Biases."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spma_jax import files
from spma_jax.config.settings import Settings
from spma_jax.errors import UsageError
from spma_jax.training import hosts

Callback = Callable[[dict[str, Any]], Any]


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
    """Yields the function that tells every listener. Only the leader's have anything to hear."""
    listeners = [callback] if callback and hosts.is_leader() else []

    def tell(event: dict[str, Any]) -> None:
        for listener in listeners:
            listener(event)

    with contextlib.ExitStack() as stack:
        if settings.wandb_project:
            listeners += hosts.on_all(lambda: _wandb(settings, workdir, stack))
        yield tell


def _wandb(settings: Settings, workdir: Path, stack: contextlib.ExitStack) -> list[Callback]:
    """One W&B run for the launch, in which each phase has its own axis of steps."""
    if not hosts.is_leader():
        return []
    import wandb

    local = Path() if files.is_remote(workdir) else workdir
    name = workdir.name or workdir.absolute().name
    options: Any = {"name": name, "dir": os.environ.get("WANDB_DIR", local)}
    try:
        run = wandb.init(
            project=settings.wandb_project, config=dataclasses.asdict(settings), **options
        )
    except wandb.Error as error:
        raise UsageError(f"cannot start Weights & Biases: {error}") from error
    stack.enter_context(run)
    phases: set[str] = set()

    def log(event: dict[str, Any]) -> None:
        prefix = (
            event["phase"] if event["kind"] == "step" else f"seed{event['seed']}/{event['method']}"
        )
        values = event["metrics"] | ({"step": event["step"]} if event["kind"] == "step" else {})
        if event["kind"] == "step" and prefix not in phases:
            phases.add(prefix)
            run.define_metric(f"{prefix}/*", step_metric=f"{prefix}/step")
        run.log({f"{prefix}/{name}": value for name, value in values.items()})

    return [log]
