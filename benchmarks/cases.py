"""What is timed, and how a side of the comparison talks to the driver."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Past the warm-up, and before any fall of the rate.
TIMED_EPOCH = 1
# As at full size: one pass to refresh the anchor comes with ten passes of training.
EPOCHS_PER_REFRESH = 10


class Case(NamedTuple):
    method: str
    width: int
    batch_size: int
    anchor_batch_size: int  # 0 for GATF
    images: int
    epochs: int  # of the whole run; 0 times the step alone

    @property
    def rows(self) -> int:
        return self.batch_size + self.anchor_batch_size


# Width 16 has the batches of the `:small` configs, and width 64 a quarter of the papers'.
CASES = (
    Case("spma_og", 16, 64, 32, images=2560, epochs=5),
    Case("gatf", 16, 128, 0, images=1152, epochs=10),
    Case("spma_og", 64, 64, 24, images=640, epochs=0),
    Case("gatf", 64, 64, 0, images=640, epochs=0),
)


def seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def serve(greeting: dict[str, Any], actions: dict[str, Callable[[], Any]]) -> None:
    """Prints the greeting, and then answers each named action with its time and the peak memory."""
    print(json.dumps(greeting), flush=True)
    for line in sys.stdin:
        spent = seconds(actions[line.strip()])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": spent, "peak_bytes": peak}), flush=True)
