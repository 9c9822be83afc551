"""A method that a user gives as an object, as a class, or as FILE.py:NAME."""

import dataclasses
from typing import Any, NamedTuple, get_origin

import jax

from spma_jax.method import Batch, Method, MethodSettings, Params, Setup, Terms, calls
from spma_jax.method.base import name_of, stated_settings
from spma_jax.method.calls import with_settings
from spma_jax.methods import BY_NAME, Er
from spma_jax.settings.fields import Values, changed, fields_of
from spma_jax.system.errors import UsageError
from spma_jax.system.users_code import UsersCode, digest_of_object

GivenMethod = Method | type[Method] | str


class OwnMethod(NamedTuple):
    method: Method | type[Method]
    name: str  # in results and folder names
    code: UsersCode | None  # if it comes from a file
    object_digest: str  # if not. It is taken at once, as another process rebuilds the class.

    @classmethod
    def of(cls, given: GivenMethod) -> "OwnMethod":
        """Runs any file, and checks the method's settings."""
        code = UsersCode.parse(given, "a method of your own") if isinstance(given, str) else None
        try:
            found: Any = code.run() if code else given
            method: Any = found() if callable(found) and not isinstance(found, type) else found
            kind = method if isinstance(method, type) else type(method)
            if not issubclass(kind, Method):
                raise TypeError(f"it must be or make a spma_jax.Method, not {kind.__name__}")
            _require_plain_settings(kind)
            instance = with_settings(kind, kind.Settings()) if method is kind else method
            stated_settings(instance)
        except Exception as error:
            raise UsageError(f"cannot use {given}: {type(error).__name__}: {error}") from error
        # As for data, the file's folder is no part of the name.
        name = f"{code.path.name}:{code.name}" if code else name_of(instance)
        if "@" in name:
            raise UsageError(f"the name of {code.path.name if code else name} must hold no @")
        bare = with_settings(method, kind.Settings())
        vars(bare).pop("_name", None)
        return cls(method, name, code, "" if code else digest_of_object(bare))

    @property
    def kind(self) -> type[Method]:
        return self.method if isinstance(self.method, type) else type(self.method)

    @property
    def stated(self) -> Values:
        """The settings that prevail over a config's: those given, and a subclass's new defaults."""
        usual, fields = vars(self.kind.Settings()), fields_of(self.kind.Settings)
        redefined = {n: usual[n] for n, f in fields.items() if f.shared and usual[n] != f.usual}
        return redefined | ({} if isinstance(self.method, type) else stated_settings(self.method))

    def built_in_name(self, protocol: str) -> str:
        """Returns its name among the protocol's methods, or "" if it is not one of them."""
        names = (name for name, kind in BY_NAME[protocol].items() if kind is self.kind)
        return "" if self.code else next(names, "")

    def digest(self, stored: str = "") -> str:
        """Returns a digest of its code, in the form of a `stored` one."""
        return self.code.digest(stored) if self.code else self.object_digest


class WithSpmaTerms(Er):
    """Runs a method that is not made for shifts: its loss replaces the new data's term."""

    method: Method

    def init_params(self, setup: Setup) -> Params:
        return calls.new_arrays(self.method, "init_params", setup)

    def new_terms(self, batch: Batch) -> Terms:
        anchors = batch.replay and batch.replay.take(slice(self.settings.replay_batch_size))
        key = jax.random.fold_in(batch.key, 2**31 - 1)  # The anchors' order has the same source.
        given = dataclasses.replace(batch, memory={}, replay=anchors, key=key)
        return dict(calls.loss_terms(self.method, given))


def _require_plain_settings(kind: type[Method]) -> None:
    if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, MethodSettings)):
        raise TypeError("its `Settings` must be a subclass of spma_jax.MethodSettings")
    for name, value in (values := dataclasses.asdict(kind.Settings())).items():
        declared = fields_of(kind.Settings)[name].kind
        is_container = (get_origin(declared) or declared) in (list, dict, set)
        if is_container or not isinstance(value, int | float | str | tuple | None):
            raise TypeError(
                f"Settings.{name} must be declared as bool, int, float, str or a tuple of one"
            )
    changed(kind.Settings(), values, "Settings.")
