# %% [markdown]
# # After training
# Each `# %%` is a cell in VS Code or Jupytext. It runs on a CPU in under a minute, and treats the
# pixels of scikit-learn's digits as feature rows. Photos work alike, as paths or arrays.

# %% Learn the digits 0 to 7.
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import spma_jax

x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
folder, first, tested = Path(tempfile.mkdtemp()), y < 8, y_test < 8
source = folder / "digits.npz"
np.savez(source, x_train=x[first], y_train=y[first], x_test=x_test[tested], y_test=y_test[tested])

config = spma_jax.get_config("photos")
config.model.pretrained = ""
config.data.update(source=str(source), central_crop=False)
spma_jax.run(config, folder / "run")
model = spma_jax.export(folder / "run")

# %% How sure is it, and does it notice the digits that it has never seen?
print(model.probabilities(x_test[:3]).round(2))
is_known = model.is_known(x_test)
print(
    f"kept {is_known[tested].mean():.0%} of 0 to 7, and {is_known[~tested].mean():.0%} of 8 and 9"
)

# %% Teach it 8 and 9, from those rows alone.
model = model.update(x[~first], y[~first], config={"data.test_share": 0})
figures = model.evaluate(x_test, y_test)
print(f"{figures['accuracy']:.3f} of {figures['images']}", figures["confusions"][:3])

# %% Change its classes, and save it.
final = model.edit(remove=["9"], rename={"0": "zero"})
final.save(folder / "digits.model")
print(final.inspect()["class_names"])
