"""The bodies of the Open Inference Protocol, with Triton's extension for binary tensors.

In that extension a body has the JSON, whose size a header gives, and then the tensors in their
order. Numbers are little-endian, and each element of BYTES has its length in four bytes before it.
"""

import math
import struct
from typing import Annotated, NotRequired

import jax.numpy as jnp
import numpy as np
import pydantic
from typing_extensions import TypedDict

from oarlock._base.checks import suggest
from oarlock._base.types import HostArray, Json, JsonObject
from oarlock.serving.http._json import Response, as_text, dump, parse_object, respond
from oarlock.serving.http._limits import Limits, check_values
from oarlock.serving.http._servable import Column, Outputs, Parsed, Servable, TensorType

JSON_SIZE_HEADER = b"inference-header-content-length"

_BYTES = "BYTES"
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
#: By the kind of a dtype, what its JSON may hold besides null, which is a missing value.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "U": {str}}
_LENGTH = struct.Struct("<I")
_STOP_AT_FIRST_ERROR = pydantic.Field(fail_fast=True)


class _Parameters(TypedDict, total=False):
    binary_data_size: pydantic.NonNegativeInt
    binary_data: bool
    binary_data_output: bool
    classification: int


class _Input(TypedDict):
    name: str
    shape: Annotated[list[pydantic.NonNegativeInt], pydantic.Field(max_length=16)]
    datatype: str
    parameters: NotRequired[_Parameters | None]
    data: NotRequired[Json]


class _Output(TypedDict):
    name: str
    parameters: NotRequired[_Parameters | None]


class _Request(TypedDict):
    id: NotRequired[str | None]
    parameters: NotRequired[_Parameters | None]
    inputs: Annotated[list[_Input], _STOP_AT_FIRST_ERROR]
    outputs: NotRequired[Annotated[list[_Output], _STOP_AT_FIRST_ERROR] | None]


_validate = pydantic.TypeAdapter(_Request).validate_python


def parse_infer(
    body: bytes, json_size: bytes | None, model: Servable, limits: Limits, identity: JsonObject
) -> Parsed:
    """Reads a request. `json_size` is its header's value, and `identity` goes into the answer."""
    if json_size is not None and not (json_size.isdigit() and int(json_size) <= len(body)):
        raise ValueError("Inference-Header-Content-Length must be a size within the body.")
    position = len(body) if json_size is None else int(json_size)
    request = _parse_request(body[:position])
    tensors: dict[str, tuple[_Input, bytes | None]] = {}
    for tensor in request["inputs"]:
        name = tensor["name"]
        if name in tensors:
            raise ValueError(f"The request has the input {name[:60]!r} twice. Keep one.")
        size = (tensor.get("parameters") or {}).get("binary_data_size")
        tensors[name] = tensor, None if size is None else body[position : position + size]
        position += size or 0
        if position > len(body):
            raise ValueError(f"The body ends within the binary data of {name[:60]!r}.")
    if position < len(body):
        raise ValueError(f"The body has {len(body) - position:,} bytes after its last tensor.")
    columns = {
        name: _read_tensor(*tensors[given], model.inputs.get(name), limits)
        for name, given in model.find_inputs(tensors).items()
    }
    is_binary = _wanted_outputs(request, model)
    if request.get("id") is not None:
        identity = identity | {"id": request["id"]}
    return columns, lambda outputs: _answer(outputs, is_binary, identity)


def metadata(name: str, version: int, model: Servable) -> JsonObject:
    def describe(tensors: dict[str, TensorType]) -> list[JsonObject]:
        return [
            {"name": name, "datatype": _datatype(tensor.dtype), "shape": [-1, *tensor.shape]}
            for name, tensor in tensors.items()
        ]

    return {
        "name": name,
        "versions": [str(version)],
        "platform": "oarlock_export",
        "inputs": describe(model.inputs),
        "outputs": describe(model.outputs),
    }


def _parse_request(text: bytes) -> _Request:
    parsed = parse_object(text)
    try:
        return _validate(parsed, strict=True)
    except pydantic.ValidationError as error:
        details = error.errors(include_input=False)[0]
        where = ".".join(map(str, details["loc"]))
        match details["loc"]:
            case ("inputs", int(number), _, *_):
                where += f" of {str(parsed['inputs'][number].get('name'))[:60]!r}"
        raise ValueError(f"{where}: {details['msg']}.") from None


def _wanted_outputs(request: _Request, model: Servable) -> dict[str, bool]:
    """Returns, for each output that is asked for, whether it is to be binary."""
    default = (request.get("parameters") or {}).get("binary_data_output", False)
    wanted = {}
    for output in request.get("outputs") or ():
        name, parameters = output["name"], output.get("parameters") or {}
        if name not in model.outputs:
            raise ValueError(
                f"There is no output {name[:60]!r}. {suggest(name[:60], model.outputs)}"
            )
        if parameters.get("classification"):
            raise ValueError(f"The parameter 'classification' of {name!r} is not supported.")
        wanted[name] = parameters.get("binary_data", default)
    return wanted or dict.fromkeys(model.outputs, default)


def _read_tensor(
    tensor: _Input, binary: bytes | None, expected: TensorType | None, limits: Limits
) -> Column:
    name, datatype, shape = tensor["name"], tensor["datatype"], tensor["shape"] or [1]
    if datatype != _BYTES and datatype not in _DTYPES:
        advice = suggest(datatype[:60], [_BYTES, *_DTYPES])
        raise ValueError(f"{name!r} has the unknown datatype {datatype[:60]!r}. {advice}")
    limits.check_rows(shape[0])
    # An axis of 0 leaves no values, but the axes before it would still make lists.
    check_values(name, math.prod(filter(None, shape)))
    values: Column
    if binary is None:
        values = _from_json(name, datatype, tensor.get("data"))
    elif datatype == _BYTES:
        values = _unpack_bytes(name, binary, math.prod(shape))
    elif len(binary) % _DTYPES[datatype].itemsize:
        raise ValueError(
            f"The {len(binary):,} bytes of {name!r} are no whole number of {datatype}."
        )
    else:
        values = np.frombuffer(binary, _DTYPES[datatype])
    if len(values) != math.prod(shape):
        raise ValueError(
            f"{name!r} has {len(values):,} values, which do not fill the shape {shape}."
        )
    # Triton's clients often give a value for each row the shape [rows, 1].
    if len(shape) == 1 or (shape[1:] == [1] and expected is not None and not expected.shape):
        return values
    return (
        np.array(values, object).reshape(shape)
        if isinstance(values, list)
        else values.reshape(shape)
    )


def _from_json(name: str, datatype: str, data: Json) -> list[Json]:
    """Flattens the data, which may be nested. It keeps all of a number's digits."""
    if not isinstance(data, list):
        raise ValueError(f"{name!r} needs a list as its 'data', or a 'binary_data_size'.")
    while (types := set(map(type, data))) == {list}:
        data = [value for part in data for value in part]
    kind = "U" if datatype == _BYTES else _DTYPES[datatype].kind
    if not types - {type(None)} <= _JSON_TYPES.get(kind, {int, float}):
        raise ValueError(f"The data of {name!r} has values that are not {datatype}.")
    return data


def _unpack_bytes(name: str, data: bytes, count: int) -> list[Json]:
    values = []
    end = 0
    try:
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            values.append(as_text(data[start:end]))
    except struct.error:
        end = -1
    if end != len(data):
        raise ValueError(f"The binary data of {name!r} is not {count:,} elements of BYTES.")
    return values


def _answer(outputs: Outputs, is_binary: dict[str, bool], identity: JsonObject) -> Response:
    tensors = []
    binary = []
    for name in is_binary:
        values = outputs[name]
        tensor: JsonObject = {
            "name": name,
            "datatype": _datatype(values.dtype),
            "shape": values.shape,
        }
        if is_binary[name]:
            binary.append(_pack(values))
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            tensor["data"] = values.ravel().tolist()
        tensors.append(tensor)
    answer = identity | {"outputs": tensors}
    if not binary:
        return respond(answer)
    text = dump(answer)
    headers = (b"content-type", b"application/octet-stream"), (JSON_SIZE_HEADER, b"%d" % len(text))
    return Response(200, b"".join([text, *binary]), headers)


def _pack(values: HostArray) -> bytes:
    if values.dtype.kind != "U":
        return values.tobytes()
    elements = (value.encode() for value in values.ravel().tolist())
    return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def _datatype(dtype: np.dtype) -> str:
    return _BYTES if dtype.kind == "U" else _DATATYPES[dtype]
