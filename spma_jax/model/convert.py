"""Makes a file of a model that runs without this package: ONNX, or JAX's StableHLO."""

import contextlib
import dataclasses
import io
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from spma_jax.model.learning import scoring
from spma_jax.model.loaded import Loaded
from spma_jax.storage.records import Json
from spma_jax.system.errors import UsageError, unknown
from spma_jax.system.outputs import Receipt, require_writable

_Outputs = Callable[[jax.Array], dict[str, jax.Array]]

FORMAT_VERSION = 2

# In the order of ONNX's outputs. The last two need a calibration.
_OUTPUTS = ("scores", "familiarity", "probabilities", "is_known")
_OPSET = 18  # The newest that ONNX Runtime's CUDA provider runs whole.
_LARGEST_ONNX = 2**31 - 2**26  # bytes of weights: a protobuf message ends at 2 GiB
_SMALLEST_MOVED = 1024  # bytes. Runtimes read smaller constants, such as shapes, from the graph.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def convert(model: Loaded, to: str, output: Path) -> list[Path]:
    """Writes a file that maps a batch from `Model.preprocess`, of any size, to its `_OUTPUTS`.

    Returns its path, and that of any file of weights that goes with it.
    """
    seen = require_writable(output, "convert")
    contents = _converted(model, to, output)
    with Receipt.locked(output, seen) as receipt:
        receipt.write(contents, "convert")
    return list(contents)


def _converted(model: Loaded, to: str, output: Path) -> dict[Path, bytes]:
    if to not in (converters := {"onnx": _onnx, "stablehlo": _stablehlo}):
        raise unknown("format", to, converters)
    if to == "onnx" and model.settings.precision != "float32":  # Its CPU kernels lack bfloat16.
        settings = dataclasses.replace(model.file.settings, precision="float32")
        model = model.with_file(dataclasses.replace(model.file, settings=settings))
    notes = {"format_version": FORMAT_VERSION, "class_names": model.file.class_names}
    if calibration := model.calibration:
        notes |= {"temperature": calibration.temperature, "threshold": calibration.threshold()}
    if tokenizer := model.form.tokenizer:
        notes |= {"tokenizer": json.loads(tokenizer.as_json()), "prefix": tokenizer.settings.prefix}
    notes |= {"input": model.form.input_name, "outputs": _OUTPUTS if calibration else _OUTPUTS[:2]}
    try:
        return converters[to](*_traced(model, notes), notes, output)
    except ImportError as error:
        raise UsageError(
            f'this needs the convert extra ({error}): pip install ".[convert]"'
        ) from error
    except Exception as error:  # A user's own code may need a fixed batch, or a rare operation.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot convert to {to}: {type(error).__name__}: {cause}") from error


def _traced(model: Loaded, notes: Json) -> tuple[_Outputs, jax.ShapeDtypeStruct]:
    """Returns the outputs as a flat list of primitives, and their batch of any size."""

    def outputs(inputs: jax.Array) -> list[jax.Array]:
        if view := model.view:
            mean, std = np.array(view.mean, np.float32), np.array(view.std, np.float32)
            inputs = (inputs.astype(jnp.float32) / 255 - mean) / std
        if extractor := model.backbone.extractor:
            inputs = extractor.network.features(inputs)
        scores, by_class = scoring.assessment(
            *model.scorer, scoring.features(*model.scorer, inputs)
        )
        found = [scores, familiarity := by_class.max(1)]
        if "threshold" in notes:
            odds = jnp.exp((scores - scores.max(1, keepdims=True)) / notes["temperature"])
            found += [odds / odds.sum(1, keepdims=True), familiarity >= notes["threshold"]]
        return found

    sizes = jax.export.symbolic_shape("batch, tokens")
    shape = sizes if model.form.tokenizer else (sizes[0], *model.form.batch_shape)
    whole = jax.make_jaxpr(outputs)(batch := jax.ShapeDtypeStruct(shape, model.form.batch_type))
    flat = jaxpr_as_fun(jax.make_jaxpr(lambda inputs: _folded(whole, [inputs]))(batch))
    return lambda inputs: dict(zip(notes["outputs"], flat(inputs), strict=True)), batch


def _folded(program: Any, arguments: list[Any]) -> list[Any]:
    """Runs a jaxpr with its calls inlined. What reads only the weights is computed at once.

    So a Cholesky factor becomes a constant, and the file needs no linear algebra.
    """
    jaxpr = getattr(program, "jaxpr", program)
    given = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variables: Any) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for step in jaxpr.eqns:
        inputs, name = read(step.invars), step.primitive.name
        sizes = [size for output in step.outvars for size in output.aval.shape]
        is_constant = name != "dim_as_value" and not any(map(jax.export.is_symbolic_dim, sizes))
        is_constant &= not any(isinstance(value, jax.core.Tracer) for value in inputs)
        if name in _CALLS:
            results = _folded(step.params[_CALLS[name]], inputs)
        else:
            with jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext():
                results = step.primitive.bind(*inputs, **step.params)
            results = results if step.primitive.multiple_results else [results]
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _stablehlo(
    outputs: _Outputs, batch: jax.ShapeDtypeStruct, notes: Json, output: Path
) -> dict[Path, bytes]:
    exported = jax.export.export(jax.jit(outputs), platforms=("cpu", "cuda", "tpu"))(batch)
    # The name is the only free text that the format has.
    return {output: bytes(dataclasses.replace(exported, fun_name=json.dumps(notes)).serialize())}


def _onnx(
    outputs: _Outputs, batch: jax.ShapeDtypeStruct, notes: Json, output: Path
) -> dict[Path, bytes]:
    # They warn at length of unused plugins, and of optional type hints that they leave out.
    for name in ("jax2onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    import jax2onnx
    import onnx

    names = {"input_names": [notes["input"]], "output_names": list(notes["outputs"])}
    model = jax2onnx.to_onnx(lambda x: tuple(outputs(x).values()), [batch], opset=_OPSET, **names)
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in notes.items()})
    tensors = [t for t in model.graph.initializer if len(t.raw_data) >= _SMALLEST_MOVED]
    if sum(len(tensor.raw_data) for tensor in tensors) <= _LARGEST_ONNX:
        return {output: model.SerializeToString()}
    beside, weights = output.with_name(f"{output.name}.data"), io.BytesIO()
    for tensor in tensors:
        offset, length = weights.tell(), weights.write(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, beside.name, offset, length)
        tensor.ClearField("raw_data")
    return {beside: weights.getvalue(), output: model.SerializeToString()}
