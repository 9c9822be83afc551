# %% [markdown]
# # After training
# Each `# %%` is a cell in VS Code or Jupytext. It runs on a CPU in under a minute, and treats the
# pixels of scikit-learn's digits as feature rows. Photos work alike, as paths or arrays.

# %% Learn the digits 0 to 7.
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import spma_jax

x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
first, tested = y < 8, y_test < 8
model = spma_jax.fit(spma_jax.methods.Lda(), x[first], y[first])

# %% How sure is it, and does it notice the digits that it has never seen?
answer = model.classify(x_test)
print(answer.probabilities[:3].round(2))
is_known = answer.is_known
print(
    f"kept {is_known[tested].mean():.0%} of 0 to 7, and {is_known[~tested].mean():.0%} of 8 and 9"
)

# %% Teach it 8 and 9, from those rows alone.
model = model.update(x[~first], y[~first])
figures = model.evaluate(x_test, y_test)
print(f"{figures['accuracy']:.3f} of {figures['images']}", figures["confusions"][:3])

# %% Change its classes, and save it.
final = model.edit(remove=["9"], rename={"0": "zero"})
final.save(Path(tempfile.mkdtemp()) / "digits.model")
print(final.inspect()["class_names"])
