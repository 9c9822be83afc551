"""The peer of `benchmarks.photos`: a script of transformers and scikit-learn.

    python torch_photos.py train FOLDER MODEL.npz [--draft]
    python torch_photos.py predict FOLDER MODEL.npz [--draft]

It gives DINOv2 the same view of a photo as we do. With --draft it also knows our JPEG shortcut.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModel

_NAME, _SIDE, _BATCH_SIZE = "facebook/dinov2-small", 224, 8
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def read(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        if "--draft" in sys.argv:
            image.draft(None, (2 * _SIDE, 2 * _SIDE * image.height // image.width))
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(ImageOps.pad(image, (_SIDE, _SIDE), color="grey").convert("RGB"))


@torch.inference_mode()
def features(paths: list[Path]) -> np.ndarray:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        decoded = pool.map(read, paths)
        network = AutoModel.from_pretrained(_NAME).eval()
        pixels = torch.from_numpy(np.stack(list(decoded)))
    batches = ((pixels / 255 - _MEAN) / _STD).permute(0, 3, 1, 2).split(_BATCH_SIZE)
    return torch.cat([network(batch).pooler_output for batch in batches]).numpy()


def main(command: str, folder: Path, model: Path) -> None:
    paths = sorted(folder.rglob("*.jpg"))
    rows = features(paths)
    if command == "train":
        from sklearn.covariance import OAS
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        head = LinearDiscriminantAnalysis("lsqr", covariance_estimator=OAS())
        head.fit(rows, [path.parent.name for path in paths])
        np.savez(model, weights=head.coef_, biases=head.intercept_, names=head.classes_, rows=rows)
    else:
        head = np.load(model)
        print(*head["names"][(rows @ head["weights"].T + head["biases"]).argmax(1)])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
