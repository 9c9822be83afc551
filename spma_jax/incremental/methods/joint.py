"""The ceiling: each task goes on training on the images of all tasks so far."""

from spma_jax.incremental.strategy import IncrementalMethodSettings
from spma_jax.method import Method


class Joint(Method):
    class Settings(IncrementalMethodSettings):
        revisits_old_tasks = True
