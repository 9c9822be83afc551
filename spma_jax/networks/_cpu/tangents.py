"""A custom gradient that, unlike `jax.custom_vjp`, leaves `jax.jvp` and `jax.hessian` working."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]


def tangent_with_transpose(
    name: str, tangent: Callable[..., jax.Array], gradients: Callable[..., Arrays]
) -> Callable[..., jax.Array]:
    """Returns `f(outputs, *primals, *tangents, **options)`, for the rule of a `jax.custom_jvp`.

    Forward mode calls `tangent(*primals, *tangents, **options)`, and reverse mode
    `gradients(*primals, cotangent, **options)`. The outputs only give the result's type.
    """

    def forward(_: jax.Array, /, *operands: jax.Array, **options: object) -> jax.Array:
        return tangent(*operands, **options)

    def backward(
        cotangent: object, _: object, *operands: object, **options: object
    ) -> list[object]:
        primals, tangents = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        found = gradients(*primals, ad.instantiate_zeros(cotangent), **options)
        pairs = zip(tangents, found, strict=True)
        wanted = [gradient if ad.is_undefined_primal(given) else None for given, gradient in pairs]
        return [None, *(None for _ in primals), *wanted]

    def differentiated(primals: Arrays, tangents: Arrays, **options: object) -> Arrays:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(forward, **options), tuple(primals), tangents)

    def batched(operands: Arrays, axes: Sequence[int], **options: object) -> tuple[jax.Array, int]:
        return jax.vmap(functools.partial(forward, **options), tuple(axes))(*operands), 0

    primitive = Primitive(name)
    primitive.def_impl(forward)
    primitive.def_abstract_eval(lambda outputs, *_, **__: outputs)
    mlir.register_lowering(primitive, mlir.lower_fun(forward, multiple_results=False))
    ad.primitive_transposes[primitive], ad.primitive_jvps[primitive] = backward, differentiated
    batching.primitive_batchers[primitive] = batched
    return primitive.bind
