"""What compiles again, and what is kept."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import spma_jax
from spma_jax.system.cpu_tuning import usable_cores
from spma_jax.training import programs
from tests import tiny

SHIFT = "spma@learning_rate=0.02@geometry=0.3@weight_decay=0.1@teacher_learning_rate=0.002"
GATF = "gatf@learning_rate=0.02@first_learning_rate=0.03@anchoring=2@anti_collapse=0.5"


@pytest.mark.parametrize(
    ("config", "variant"),
    [
        (tiny.config, SHIFT),
        (tiny.digits, GATF),
        pytest.param(tiny.digits, "lwf@distillation=3@learning_rate=0.01", marks=pytest.mark.slow),
        pytest.param(tiny.digits, "ewc@penalty=3", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_other_weights_and_rates_compile_nothing_and_still_count(config, variant, tmp_path, caplog):
    def run(name, method):
        spma_jax.run(config({"methods": method}), tmp_path / name)
        return [path.read_text() for path in sorted((tmp_path / name).rglob("terms.jsonl"))]

    programs._compiled.cache_clear()
    plain = run("plain", variant.partition("@")[0])
    with jax.log_compiles():
        reusing = run("reusing", variant)
        jax.jit(lambda x: x + 1)(0)
    assert sum("Compiling" in record.message for record in caplog.records) == 1
    programs._compiled.cache_clear()
    assert {*plain} != {*reusing} == {*run("alone", variant)}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_programs_past_the_limit_give_their_memory_maps_back():
    def scaled(factor, rows):
        return factor * rows

    def maps_after(factors):
        for factor in factors:
            assert programs.jitted(scaled, factor)(np.ones(2))[0] == factor
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    count = programs._PROGRAMS_KEPT
    full = maps_after(range(count))
    assert maps_after(range(count, 3 * count)) - full < count


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs two Linux cores")
def test_cached_code_serves_only_launches_with_as_many_cores(tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}

    def cached_after_a_launch_on(cores):
        code = f"""
import os
os.sched_setaffinity(0, {cores})
import jax
from spma_jax.training.programs import jitted
def doubled(rows):
    return 2 * rows
jitted(doubled)(jax.numpy.ones(3))
"""
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)
        return len([*tmp_path.glob("*doubled*-cache")])

    first, second, *_ = os.sched_getaffinity(0)
    launches = [first], [second], [first, second]
    assert [*map(cached_after_a_launch_on, launches)] == [1, 1, 2]
