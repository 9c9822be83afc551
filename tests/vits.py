"""Small random transformers in each library's layout, and their forward pass in NumPy."""

import json

import numpy as np
import safetensors.numpy
from scipy.special import erf, softmax

WIDTH, PATCH, GRID, DEPTH = 8, 4, 2, 2
_HUGGING_FACE = (
    "embeddings.patch_embeddings.projection",
    "embeddings.cls_token",
    "embeddings.position_embeddings",
    "encoder.layer",
    "attention.output.dense",
    "layernorm",
)
_MLP = ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
NAMES = {
    "timm": ("patch_embed.proj", "cls_token", "pos_embed", "blocks", "attn.proj", "norm", *_MLP),
    "google": (
        *_HUGGING_FACE,
        *("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    ),
    "dinov2": (*_HUGGING_FACE, *_MLP),
}


def drawn(layout, images):
    """Draws each tensor as the forward pass comes to it. Returns them, and the features."""
    patches, first, positions, blocks, output, last, norm1, norm2, up, down = NAMES[layout]
    rng, tensors, heads = np.random.RandomState(0), {}, 1 if layout == "timm" else 2

    def draw(name, *shape, mean=0.0):
        tensors[name] = np.float32(mean + 0.3 * rng.normal(size=shape))
        return tensors[name]

    def dense(name, rows, width):
        return rows @ draw(f"{name}.weight", width, rows.shape[-1]).T + draw(f"{name}.bias", width)

    def norm(name, rows):
        rows = (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True)
        return rows * draw(f"{name}.weight", WIDTH, mean=1) + draw(f"{name}.bias", WIDTH)

    def scale(name):
        return draw(f"{name}.lambda1", WIDTH, mean=1) if layout == "dinov2" else 1

    cells = images.reshape(len(images), GRID, PATCH, GRID, PATCH, 3)
    x = np.einsum("naibjc,ocij->nabo", cells, draw(f"{patches}.weight", WIDTH, 3, PATCH, PATCH))
    x = x.reshape(len(x), -1, WIDTH) + draw(f"{patches}.bias", WIDTH)
    x = np.concatenate([draw(first, 1, 1, WIDTH).repeat(len(x), 0), x], 1)
    x = x + draw(positions, 1, GRID**2 + 1, WIDTH)
    for at in (f"{blocks}.{index}." for index in range(DEPTH)):
        h = norm(at + norm1, x)
        if layout == "timm":
            parts = np.split(dense(at + "attn.qkv", h, 3 * WIDTH), 3, -1)
        else:
            names = ("query", "key", "value")
            parts = [dense(f"{at}attention.attention.{name}", h, WIDTH) for name in names]
        q, k, v = (part.reshape(*h.shape[:2], heads, -1) for part in parts)
        weights = softmax(np.einsum("nthd,nshd->nhts", q, k) / np.sqrt(WIDTH / heads), -1)
        mixed = np.einsum("nhts,nshd->nthd", weights, v).reshape(x.shape)
        x = x + scale(at + "layer_scale1") * dense(at + output, mixed, WIDTH)
        h = dense(at + up, norm(at + norm2, x), 4 * WIDTH)
        x = x + scale(at + "layer_scale2") * dense(at + down, h * (1 + erf(h / 2**0.5)) / 2, WIDTH)
    features = norm(last, x)[:, 0]
    if layout == "google":
        tensors = {f"vit.{name}": tensor for name, tensor in tensors.items()}
    spare = {"timm": "head.bias", "google": "classifier.bias", "dinov2": "embeddings.mask_token"}
    return tensors | {spare[layout]: np.zeros(3, np.float32)}, features


def write(folder, layout="timm", **changes):
    """Writes a folder as the hub has it, and returns its path."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = drawn(layout, np.zeros((1, GRID * PATCH, GRID * PATCH, 3)))[0] | changes
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    scaling = {"mean": [0.4] * 3, "std": [0.3] * 3}
    files = {"config.json": {"pretrained_cfg": scaling}}
    if layout != "timm":
        view = {f"image_{name}": values for name, values in scaling.items()}
        view["crop_size"] = {"height": GRID * PATCH}
        files = {"config.json": {"num_attention_heads": 2}, "preprocessor_config.json": view}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
