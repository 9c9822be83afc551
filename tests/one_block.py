"""The command with a ResNet of one stem, which has BatchNorm but compiles in a moment."""

import functools
import os
import signal
import sys

from spma_jax import cli
from spma_jax.networks import backbones
from spma_jax.training.progress import Progress


def no_block(*_, **__):
    return lambda maps, training: maps


def main():
    from jaxlib import _jax

    # Gloo would otherwise listen on whatever address the host's name has.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = on_loopback
    backbones.BasicBlock = no_block
    advance = Progress.advance

    def advance_and_signal(progress, **options):
        advance(progress, **options)
        # As in "SIGTERM 20": a signal to itself or a FAULT, and the step that it follows.
        name, step = os.environ.get("STOP", "- 0").split()
        if progress._done == int(step):
            if name == "FAULT":
                raise OSError("No space left on device")
            os.kill(os.getpid(), signal.Signals[name])

    Progress.advance = advance_and_signal
    sys.exit(cli.main(sys.argv[1:]))


if __name__ == "__main__":
    main()
