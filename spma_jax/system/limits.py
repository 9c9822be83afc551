"""Limits far above real use. A larger value is taken for a typing error, and refused."""

from spma_jax.system.errors import UsageError

EPOCHS = 100_000
SEEDS = 1_000
GRID_POINTS = 10_000
RUNS = 20_000  # seeds times methods and variants, over all of a sweep's jobs
CLASSES = 50_000
WEIGHT = 1_000_000  # of one example
ARRAY_SIDE = 4_096  # of images that keep their size


def require_within(count: int, limit: int, what: str, advice: str) -> None:
    """Raises `UsageError` if `count` is above `limit`. `what` has a {} for the count."""
    if count > limit:
        found = what.replace("{}", f"{count:,}")
        raise UsageError(f"{found}, and the limit is {limit:,}. {advice}")
