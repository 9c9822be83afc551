"""Fine-tunes a small language model on a mesh, with and without `retention_loss`.

    JAX_NUM_CPU_DEVICES=4 python examples/finetune_transformer.py   # or on all of a host's GPUs

The model learns English from the Python reference, and is then fine-tuned on Python source code.
Both come with the interpreter. Batches are split along the mesh's "data" axis, and the features
along its "model" axis. The loss needs to know of neither.
"""

import argparse
import inspect
import typing
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from spma_jax import charts, losses, metrics

WIDTH, LAYERS, LENGTH, VOCABULARY = 64, 2, 48, 128
BATCH_SIZE, ANCHORS, ANCHOR_BATCH_SIZE = 32, 256, 8
PADDING = 0


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 256, rngs=rngs), nnx.Linear(256, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=jnp.tri(LENGTH, dtype=bool)[None, None])
        return x + self.down(nnx.relu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((LENGTH, WIDTH)))
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.norm, self.head = (
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, VOCABULARY, rngs=rngs),
        )

    def __call__(self, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Features (batch, tokens, WIDTH), and the logits of each next character."""
        x = self.embed(jax.nn.one_hot(lines[:, :-1], VOCABULARY)) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        features = self.norm(x)
        return jax.sharding.reshard(features, jax.P("data", None, "model")), self.head(features)


def is_real(lines: jax.Array) -> jax.Array:
    return lines[:, 1:] != PADDING


def bits_per_character(model: Transformer, lines: jax.Array) -> jax.Array:
    nats = optax.losses.softmax_cross_entropy(
        model(lines)[1], jax.nn.one_hot(lines[:, 1:], VOCABULARY)
    )
    return nats.mean(where=is_real(lines)) / np.log(2)


def retention(
    model: Transformer, teacher: Transformer, memory: charts.ChartMemory, anchors: jax.Array
) -> jax.Array:
    (features, logits), (teacher_features, teacher_logits) = model(anchors), teacher(anchors)
    return losses.retention_loss(
        features, teacher_features, logits, teacher_logits, memory, where=is_real(anchors)
    )


def train(model: Transformer, lines: np.ndarray, steps: int, old: typing.Any = None) -> Transformer:
    """Trains a copy. `old` is the teacher, its charts, and the old lines to hold the model on."""
    graph, params = nnx.split(model)
    optimizer, rng = optax.adamw(optax.cosine_decay_schedule(5e-3, steps)), np.random.default_rng(0)

    def loss(params: nnx.State, batch: jax.Array, held: typing.Any) -> jax.Array:
        student = nnx.merge(graph, params)
        return bits_per_character(student, batch) + (retention(student, *held) if held else 0)

    @jax.jit
    def step(params: nnx.State, state: typing.Any, *inputs: typing.Any) -> typing.Any:
        updates, state = optimizer.update(jax.grad(loss)(params, *inputs), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for index in range(steps):
        held = old and (
            *old[:2],
            shared(np.roll(old[2], index * ANCHOR_BATCH_SIZE, 0)[:ANCHOR_BATCH_SIZE]),
        )
        batch = shared(rng.choice(lines, BATCH_SIZE))
        params, state = jax.block_until_ready(step(params, state, batch, held))
    return nnx.merge(graph, params)


def shared(lines: np.ndarray) -> jax.Array:
    return jax.device_put(lines, jax.P("data"))


def read(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Distinct lines as padded ASCII codes: those to train on, and 256 to test on."""
    lines = {line.strip().encode("ascii", "replace")[: LENGTH + 1] for line in text.splitlines()}
    padded = [list(line.ljust(LENGTH + 1, b"\0")) for line in sorted(lines) if len(line) > 20]
    shuffled = np.random.default_rng(0).permutation(np.array(padded, np.int32))
    return shuffled[256:], shuffled[:256]


def main(steps: int = 600) -> dict[str, dict[str, float]]:
    english, english_test = read("\n".join(topics.values()))
    source = "\n".join(map(inspect.getsource, (argparse, inspect, typing)))
    code, code_test = read("\n".join(line for line in source.splitlines() if "(" in line))
    columns = 2 if jax.device_count() % 4 == 0 else 1
    with jax.set_mesh(jax.make_mesh((jax.device_count() // columns, columns), ("data", "model"))):
        teacher = train(Transformer(nnx.Rngs(0)), english, steps)
        anchors = shared(english[:ANCHORS])
        features = jax.jit(lambda model, lines: model(lines)[0])
        memory = charts.build_chart_memory(features(teacher, anchors), where=is_real(anchors))
        models = {
            "teacher": teacher,
            "plain fine-tuning": train(teacher, code, steps // 3),
            "with retention_loss": train(
                teacher, code, steps // 3, (teacher, memory, english[:ANCHORS])
            ),
        }

        @jax.jit
        def score(model: Transformer, old: jax.Array, new: jax.Array) -> dict[str, jax.Array]:
            cka = metrics.linear_cka(model(old)[0], teacher(old)[0], where=is_real(old))
            english, code = (bits_per_character(model, lines) for lines in (old, new))
            return {"english": english, "code": code, "cka": cka}

        tests = shared(english_test), shared(code_test)
        return {name: jax.tree.map(float, score(model, *tests)) for name, model in models.items()}


if __name__ == "__main__":
    for name, found in main().items():
        bits = f"English {found['english']:.2f}, code {found['code']:.2f}"
        print(f"{name:20} bits a character: {bits}; CKA with the teacher {found['cka']:.2f}")
