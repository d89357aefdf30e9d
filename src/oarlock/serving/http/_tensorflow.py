"""The bodies of TensorFlow Serving's REST API, as its `api_rest.md` describes them."""

import itertools
from collections.abc import Iterable

import numpy as np

from oarlock._base.checks import suggest
from oarlock._base.types import Json, JsonObject
from oarlock.data.broadcasting import shared_columns
from oarlock.serving.http._json import Response, is_encoded_bytes, parse_object, respond
from oarlock.serving.http._limits import Limits
from oarlock.serving.http._ready_model import PROBABILITIES
from oarlock.serving.http._servable import (
    DEFAULT_SIGNATURE,
    PREDICTION,
    Column,
    Outputs,
    Parsed,
    Servable,
    TensorType,
)

#: The types whose names differ from NumPy's.
_TYPE_NAMES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


def parse_predict(body: bytes, model: Servable, limits: Limits) -> Parsed:
    request = parse_object(body)
    signature = request.get("signature_name") or DEFAULT_SIGNATURE
    signatures = model.signatures
    if not isinstance(signature, str) or signature not in signatures:
        shown = str(signature)[:60]
        raise ValueError(f"The model has no signature {shown!r}. {suggest(shown, signatures)}")
    names = signatures[signature]
    if ("instances" in request) == ("inputs" in request):
        raise ValueError(
            "The body must have either 'instances' with rows, or 'inputs' with columns."
        )
    is_by_row = "instances" in request

    def answer(outputs: Outputs) -> Response:
        columns = {name: outputs[name].tolist() for name in names}
        result: Json = columns
        if len(names) == 1:
            result = columns[names[0]]
        elif is_by_row:
            rows = zip(*columns.values(), strict=True)
            result = [dict(zip(names, row, strict=True)) for row in rows]
        return respond({"predictions" if is_by_row else "outputs": result})

    if is_by_row:
        return _from_rows(request, "instances", model, limits), answer
    return _from_columns(request["inputs"], model), answer


def parse_classify(body: bytes, model: Servable, limits: Limits) -> Parsed:
    if not model.classes:
        raise ValueError("The model has no classes. Use :predict.")
    labels = list(map(str, model.classes))

    def answer(outputs: Outputs) -> Response:
        scores = outputs.get(PROBABILITIES)
        if scores is None:
            scores = np.column_stack([1 - outputs[PREDICTION], outputs[PREDICTION]])
        return respond(
            {"results": [list(zip(labels, row, strict=True)) for row in scores.tolist()]}
        )

    return _from_rows(parse_object(body), "examples", model, limits), answer


def parse_regress(body: bytes, model: Servable, limits: Limits) -> Parsed:
    (name, output), *others = model.outputs.items()
    if others or output.shape:
        raise ValueError("The model gives more than one number for each row. Use :predict.")
    columns = _from_rows(parse_object(body), "examples", model, limits)
    return columns, lambda outputs: respond({"results": outputs[name].tolist()})


def status(served: int, refused: Iterable[int]) -> JsonObject:
    def entry(version: int, state: str, code: str, message: str) -> JsonObject:
        status = {"error_code": code, "error_message": message}
        return {"version": str(version), "state": state, "status": status}

    entries = [entry(served, "AVAILABLE", "OK", "")]
    for version in refused:
        entries.append(entry(version, "END", "DATA_LOSS", "It was refused. The log says why."))
    return {"model_version_status": entries}


def metadata(name: str, version: int, model: Servable) -> JsonObject:
    signatures = {
        signature: {
            "inputs": {name: _describe(name, tensor) for name, tensor in model.inputs.items()},
            "outputs": {name: _describe(name, model.outputs[name]) for name in outputs},
            "method_name": "tensorflow/serving/predict",
        }
        for signature, outputs in model.signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _describe(name: str, tensor: TensorType) -> JsonObject:
    dtype = "STRING" if tensor.dtype.kind == "U" else tensor.dtype.name
    # Protobuf's JSON has 64-bit integers as text.
    sizes = [{"size": str(size), "name": ""} for size in (-1, *tensor.shape)]
    return {
        "dtype": f"DT_{_TYPE_NAMES.get(dtype, dtype.upper())}",
        "tensor_shape": {"dim": sizes, "unknown_rank": False},
        "name": name,
    }


def _from_rows(request: JsonObject, key: str, model: Servable, limits: Limits) -> dict[str, Column]:
    """Reads the rows under `key`, and the "context" that they share."""
    rows = request.get(key)
    context = request.get("context", {})
    if not isinstance(rows, list) or not isinstance(context, dict):
        raise ValueError(f"{key!r} must be a list of rows, and any 'context' must be an object.")
    limits.check_rows(len(rows))
    if not rows:
        return {name: [] for name in model.inputs}
    if not all(map(_has_names, rows)):
        return {_only_input(model, f"Each of {key!r}"): rows}
    # This is the commonest request, and would spend most of its time on what follows.
    if len(rows) == 1 and not context:
        return {name: [rows[0][given]] for name, given in model.find_inputs(rows[0]).items()}
    names = set(itertools.chain.from_iterable(rows))
    for name in names.intersection(context):
        raise ValueError(f"Column {name[:60]!r} is in both 'context' and {key!r}. Keep one.")
    columns: dict[str, Column] = {
        name: [context[given]] if given in context else [row.get(given) for row in rows]
        for name, given in model.find_inputs(names.union(context)).items()
    }
    if context and all(len(cells) == 1 for cells in columns.values()):
        # Nothing else says how many rows there are.
        first = next(iter(columns))
        columns[first] = [columns[first][0]] * len(rows)
    return columns


def _from_columns(inputs: Json, model: Servable) -> dict[str, Column]:
    if not _has_names(inputs):
        inputs = {_only_input(model, "'inputs'"): inputs}
    columns = {name: inputs[given] for name, given in model.find_inputs(inputs).items()}
    if all(isinstance(values, list) for values in inputs.values()):
        return columns
    shared = shared_columns(columns, model.list_columns)
    return {name: [values] if name in shared else values for name, values in columns.items()}


def _has_names(value: Json) -> bool:
    return isinstance(value, dict) and not is_encoded_bytes(value)


def _only_input(model: Servable, what: str) -> str:
    """A model with one input takes its values without its name."""
    if len(model.inputs) > 1:
        raise ValueError(f"{what} must be an object with the columns {list(model.inputs)}.")
    return next(iter(model.inputs))
