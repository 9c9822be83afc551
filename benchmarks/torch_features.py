"""The PyTorch side of `benchmarks.pretrained`: a model as timm or transformers itself runs it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cases import seconds, serve
from spma_jax.system.cpu_tuning import keep_freed_memory


def network(name: str, side: int, dtype: Any) -> Callable[[Any], Any]:
    if name.startswith("timm/"):
        import timm

        size = {"img_size": side} if "vit" in name else {}
        made = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0, **size)
        return made.to(dtype).eval()
    import transformers

    model = transformers.AutoModel.from_pretrained(name).to(dtype).eval()
    options = {} if "dinov2" in name else {"interpolate_pos_encoding": True}
    return lambda images: model(images, **options).last_hidden_state[:, 0]


def main(name: str, folder: Path) -> None:
    keep_freed_memory()
    given = np.load(folder / "inputs.npz")
    pixels, mean, std = (torch.tensor(given[key]) for key in ("pixels", "mean", "std"))
    model = network(name, pixels.shape[1], torch.float32)

    @torch.inference_mode()
    def extract(batch_size: int) -> np.ndarray:
        batches = (((batch / 255 - mean) / std) for batch in pixels.split(batch_size))
        return torch.cat([model(batch.permute(0, 3, 1, 2)) for batch in batches]).numpy()

    with torch.inference_mode():
        first = ((pixels[:2].double() / 255 - mean) / std).permute(0, 3, 1, 2)
        exact = network(name, pixels.shape[1], torch.float64)(first).numpy()
    np.save(folder / "features.npy", [extract(len(pixels))[:2], exact])
    best = (
        min((2, 5, 10), key=lambda size: seconds(lambda: extract(size))) if len(pixels) > 2 else 2
    )
    serve({"version": torch.__version__}, {"extract": lambda: extract(best)})


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
