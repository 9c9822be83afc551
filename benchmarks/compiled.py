"""Compiles the papers' full-size steps for an H100, and lowers them for a TPU, on a CPU.

Nothing is run or autotuned, so every figure is compiled, not measured.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import vit_phases
from benchmarks.cases import CASES, Case
from benchmarks.hlo import kernels_of_a_step
from benchmarks.phases import CLASSES, SHAPE, Workload, fresh_carry, job_of, noise
from spma_jax.data.dataset import View
from spma_jax.model.learning.learner import Learner
from spma_jax.model.recipes.defaults import defaults, with_values
from spma_jax.model.recipes.recipe import resolve
from spma_jax.training.dispatch import STEPS_ON_AN_ACCELERATOR, dispatches
from spma_jax.training.step import train_steps
from spma_jax.training.task import Task

# NVIDIA's published figures for the H100 SXM: bytes a second, and dense bfloat16 FLOPs a second.
BANDWIDTH, PEAK_FLOPS = 3.35e12, 989e12
H100 = f"""
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  memory_bandwidth: {BANDWIDTH:.0f}
  device_memory_size: {80 * 10**9}
  l2_cache_size: {50 * 2**20}
  shared_memory_per_core: {228 * 2**10}
  shared_memory_per_block_optin: {227 * 2**10}
  shared_memory_per_block: {48 * 2**10}
  registers_per_core_limit: {2**16}
  registers_per_block_limit: {2**16}
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}
}}
"""
COLUMNS = (
    *("Step", "Kernels", "Copies", "Inner loops", "GB moved", "In convolutions", "Scratch GB"),
    *("GFLOP", "Roofline ms", "TPU scatters"),
)

Program = tuple[Callable[..., Any], Any]  # a dispatch of several steps, and its arguments


def of_a_paper(case: Case, stem: str = "cifar") -> Program:
    case = case._replace(images=case.batch_size * STEPS_ON_AN_ACCELERATOR, stem=stem)
    phase = Workload(case._replace(steps_per_dispatch=STEPS_ON_AN_ACCELERATOR), solves=False)
    return functools.partial(train_steps, phase.job.objective, None), phase.arguments


def of_a_bare_resnet(batch_size: int) -> Program:
    """Cross-entropy and AdamW, with no augmentation."""
    steps = STEPS_ON_AN_ACCELERATOR
    fields = {"precision": "bfloat16", "batch_size": batch_size, "teacher_epochs": steps}
    settings = with_values(defaults("shift"), fields)
    learner = Learner.of(resolve(settings, "plain_ft"), SHAPE, CLASSES)
    job = job_of(learner, Task(noise(batch_size, View(), 0), np.arange(batch_size), np.uint32(0)))
    positions = next(dispatches(job.task, 0, steps, steps))
    arguments = fresh_carry(job), job.constants(job.start), positions, job.task.train
    return functools.partial(train_steps, job.objective, None), arguments


def of_a_vit(method: str) -> Program:
    objective, arguments = vit_phases.first_dispatch(
        method, vit_phases.VIT_B, 128, "bfloat16", STEPS_ON_AN_ACCELERATOR
    )
    return functools.partial(train_steps, objective, None), arguments


def of_extraction() -> Program:
    images = np.zeros((128, *vit_phases.SHAPE), np.float32)
    network = vit_phases.extractor(vit_phases.DINOV2_SMALL).network
    return lambda _, network, images: network.features(images), (None, network, images)


def figures(program: Program, deterministic: bool = False) -> list[str]:
    steps, arguments = jax.jit(program[0], donate_argnums=0), program[1]
    gpu = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    on_gpu = jax.NamedSharding(jax.sharding.Mesh(gpu.devices, "devices"), jax.P())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    placed = jax.tree.map(lambda shape: shape.update(sharding=on_gpu), shapes)
    compiled: Any = steps.lower(*placed).compile({"xla_gpu_deterministic_ops": deterministic})
    kernels = kernels_of_a_step(compiled.as_text())
    operations, moved = [kernel.operation for kernel in kernels], sum(k.bytes for k in kernels)
    flops = sum(kernel.flops for kernel in kernels)  # The dense layers add next to nothing.

    def on_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(steps(*jax.tree.unflatten(jax.tree.structure(shapes), leaves)))

    exported = jax.export.export(jax.jit(on_leaves), platforms=["tpu"])(*jax.tree.leaves(shapes))
    return [
        *map(str, (len(kernels), operations.count("copy"), operations.count("while"))),
        f"{moved / 1e9:.2f}",
        f"{sum(kernel.bytes for kernel in kernels if kernel.flops) / 1e9:.2f}",
        f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f}",
        f"{flops / 1e9:.0f}" if flops else "",
        f"{1e3 * max(moved / BANDWIDTH, flops / PEAK_FLOPS):.2f}" if flops else "",
        f"{_scattered_values(exported.mlir_module()):,}",
    ]


def _scattered_values(module: str) -> int:
    """How many values the module's scatters write. A TPU may take them one by one."""
    updates = re.findall(r'stablehlo\.scatter".*?\}\) : \(.*?, .*?, tensor<(.*?)>\)', module, re.S)
    return sum(int(np.prod([int(side) for side in shape.split("x")[:-1]])) for shape in updates)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("words", nargs="*", help="keep only the rows whose names have one of them")
    words = parser.parse_args().words or [""]
    spma, gatf = CASES["cuda"]
    rows: dict[str, Callable[[], list[str]]] = {
        "`gatf`, 256 images": lambda: figures(of_a_paper(gatf)),
        "`spma_og`, 256 + 96 images": lambda: figures(of_a_paper(spma)),
        "Bare ResNet-18, 256 images": lambda: figures(of_a_bare_resnet(gatf.batch_size)),
        "`gatf`, max-pool stem, `--deterministic`": lambda: figures(
            of_a_paper(gatf, stem="imagenet"), deterministic=True
        ),
        "`gatf_lora`, ViT-B, 128 images": lambda: figures(of_a_vit("gatf_lora")),
        "`slca`, ViT-B, 128 images": lambda: figures(of_a_vit("slca")),
        "DINOv2-small's features of 128 images, in float32": lambda: figures(of_extraction()),
    }
    print(f"Compiled, not measured: one bfloat16 step for an H100, by JAX {jax.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for name, row in rows.items():
        if any(word in name for word in words):
            print(f"| {' | '.join([name, *row()])} |", flush=True)


if __name__ == "__main__":
    main()
