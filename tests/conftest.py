import os

import jax
import pytest

from spma_jax.training.progress import Progress


@pytest.fixture(scope="session", autouse=True)
def shared_compilation_cache(tmp_path_factory):
    """Lets the commands that tests launch reuse each other's compiled code."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture
def one_device(monkeypatch):
    """Makes `run` take the jit path. Otherwise it sees two devices, and takes the pmap path."""
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)


@pytest.fixture
def trained_phases(monkeypatch):
    """The phase of every step that is trained from here on."""
    phases, advance = [], Progress.advance

    def record(progress, **options):
        phases.append(progress.phase)
        advance(progress, **options)

    monkeypatch.setattr(Progress, "advance", record)
    return phases
