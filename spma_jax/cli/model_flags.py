"""The flags that the commands on a model share."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from spma_jax.model.loaded import Loaded

Source = Annotated[str, Parameter(metavar="SOURCE")]


@Parameter(name="*")
@dataclass(frozen=True)
class ModelFlags:
    """Names a model file, and any code of the user's that it needs.

    Attributes:
      model: The model file.
      factory: If the model has a backbone of your own, the FILE.py:FUNCTION that makes it.
      method: If a method of your own trained the model, its FILE.py:NAME.
    """

    model: str
    _: KW_ONLY
    factory: str | None = None
    method: str | None = None

    def load(self) -> "Loaded":
        from spma_jax.model.loaded import Loaded
        from spma_jax.storage.model_file import read_model_file

        return Loaded.open(read_model_file(self.model), self.factory, self.method)
