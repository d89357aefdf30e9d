"""Checks and packs a batch for one device in a single call of C++, which does not hold the GIL.

The result is that of the NumPy code in `_features` and `_packing`, bit for bit. This path gives no
reason when it refuses a batch. The caller then runs the NumPy code, which raises the error.

Python's share of the work is to describe each array. All else that C++ must know depends only on
the shapes of the batch, and is cached by them. The records are the structs of kernels/cpu/pack.h.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from oarlock._base.bags import Bags
from oarlock._base.id_checks import integers
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding._layout import padded_size
from oarlock.embedding._specs import COMBINERS, MAX_IDS, Feature
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.kernels.cpu import library
from oarlock.embedding.prepare._batch import JoinedBatch
from oarlock.embedding.prepare._buffer import Span, lay_out, new_buffer
from oarlock.embedding.prepare._features import GivenIds, shape_of_array, shape_of_bags
from oarlock.embedding.prepare._ids import FeatureShape

#: The types that C++ reads as they are. Narrower integers are widened first.
_READABLE = frozenset(np.dtype(kind) for kind in (np.int32, np.uint32, np.int64, np.uint64))
#: The fields of `FeatureArrays` that follow the values of a feature without bags.
_NO_BAGS = (0, 0, 0, 0, 0)
#: The values of the C++ enum `FeatureForm`.
_ARRAY, _POOLED, _SEQUENCES = range(3)
_ABSENT = -1
_CACHED_SHAPES = 256

#: A feature's name, the shape of its array or of its lengths, whether it has bags, and whether
#: those have weights. It is a plain tuple because one is made for every feature of every batch.
_Form = tuple[str, tuple[int, ...], bool, bool]


class NativePacker:
    """Packs batches of some features, whose stacks all lie on one device."""

    def __init__(self, features: Mapping[str, Feature], stacks: Sequence[Stack]) -> None:
        self.features = features
        self.stacks = stacks
        self._names_by_stack = [
            name
            for stack in stacks
            for name, feature in features.items()
            if feature.table.name in stack.first_rows
        ]

    def pack(self, given: Mapping[str, GivenIds]) -> JoinedBatch | None:
        """Returns None if the C++ is not installed, or the batch is bad or beyond what it reads."""
        loaded = library.load()
        if loaded.pack is None:
            return None
        try:
            arrays = _Arrays()
            for name in self._names_by_stack:
                if name in given:
                    arrays.add(name, given[name])
            plan = _plan(self, tuple(arrays.forms))
            layout = _layout(plan, plan.count_entries(arrays.sizes))
        except (TypeError, ValueError, OverflowError):
            return None
        buffer = new_buffer(layout.size)
        is_packed = loaded.pack(
            layout.stack_specs,
            layout.stack_count,
            layout.feature_specs,
            _as_int64(arrays.fields),
            buffer.ctypes.data,
            loaded.lanes,
        )
        return JoinedBatch(layout.spans, buffer, plan.shapes) if is_packed else None


class _Arrays:
    """Describes the arrays of a batch to C++, and keeps any converted copy of them alive."""

    def __init__(self) -> None:
        self.forms: list[_Form] = []
        #: The number of ids of each feature.
        self.sizes: list[int] = []
        #: The fields of one `FeatureArrays` for each feature.
        self.fields: list[int] = []
        self._described: list[HostArray] = []

    def add(self, name: str, given: GivenIds) -> None:
        if not isinstance(given, Bags):
            ids = self._add_integers(given)
            self.fields += _NO_BAGS
            self.forms.append((name, ids.shape, False, False))
            self.sizes.append(ids.size)
            return
        values = self._add_integers(given.values)
        lengths = self._add_integers(given.lengths)
        if values.ndim != 1 or lengths.ndim == 0 or values.size > MAX_IDS:
            raise ValueError("The bags have the wrong shape.")
        self._add_weights(given.weights, values.shape)
        self.forms.append((name, lengths.shape, True, given.weights is not None))
        self.sizes.append(values.size)

    def _add_integers(self, given: npt.ArrayLike) -> HostArray:
        if type(given) is np.ndarray and given.dtype in _READABLE:
            array = given
        else:
            array = integers("ids", given)
            if array.dtype not in _READABLE:
                array = array.astype(np.int32, casting="safe")
        flat = array if array.ndim == 1 else array.reshape(-1)
        self._described.append(flat)
        self.fields += (_address(flat), len(flat), flat.strides[0], flat.itemsize)
        return array

    def _add_weights(self, given: npt.ArrayLike | None, shape: tuple[int, ...]) -> None:
        if given is None:
            self.fields.append(0)
            return
        with np.errstate(over="ignore"):
            weights = np.asarray(given, np.float32, order="C")
        if weights.shape != shape:
            raise ValueError("The weights have the wrong shape.")
        self._described.append(weights)
        self.fields.append(weights.ctypes.data)


class _PlannedFeature(NamedTuple):
    name: str
    feature: Feature
    #: Its position among the features of the batch.
    position: int
    form: int
    #: The shape of its array or of its lengths, and that of its vectors without `dim`.
    given_shape: tuple[int, ...]
    shape: tuple[int, ...]
    sequence_length: int
    has_weights: bool


class _StackPlan:
    """The features that a batch has of one stack."""

    def __init__(self, stack: Stack, features: list[_PlannedFeature]) -> None:
        self.stack = stack
        self.features = features
        self._pooled = [planned for planned in features if planned.form == _POOLED]
        limits = {planned.position: planned.feature.max_ids_per_batch for planned in self._pooled}
        self._limits = {position: limit for position, limit in limits.items() if limit is not None}
        self._varying = [position for position, limit in limits.items() if limit is None]
        self._fixed_size = sum(self._limits.values()) + sum(
            math.prod(planned.shape) for planned in features if planned.form != _POOLED
        )

    def count_entries(self, sizes: list[int]) -> int:
        """Like `_packing.count_entries`, given the number of ids of each feature of the batch."""
        size = self._fixed_size
        if self._varying:
            size += padded_size(sum([sizes[position] for position in self._varying]))
        if size > MAX_IDS or any(sizes[at] > limit for at, limit in self._limits.items()):
            raise ValueError("There are too many ids.")
        return size

    def entries(self, size: int) -> PyTree:
        """The shapes of what `_packing.pack_entries` returns."""
        bags = sum(math.prod(planned.shape) for planned in self.features)
        has_weights = any(planned.has_weights for planned in self._pooled)
        has_scales = any(planned.feature.combiner != "sum" for planned in self._pooled)
        arrays: list[PyTree] = [
            jax.ShapeDtypeStruct((size,), np.int32),
            jax.ShapeDtypeStruct((bags + 1,), np.int32) if self._pooled else None,
            jax.ShapeDtypeStruct((size,), np.float32) if has_weights else None,
            jax.ShapeDtypeStruct((bags,), np.float32) if has_scales else None,
        ]
        return Entries(*arrays)


class _Plan:
    """What follows from the forms of a batch's features, whatever the number of ids in its bags."""

    def __init__(self, packer: NativePacker, forms: tuple[_Form, ...]) -> None:
        self.features = [
            _plan_feature(packer.features[form[0]], position, form)
            for position, form in enumerate(forms)
        ]
        self.stacks = [
            _StackPlan(
                stack, [f for f in self.features if f.feature.table.name in stack.first_rows]
            )
            for stack in packer.stacks
        ]
        self.shapes = tuple(
            tuple(FeatureShape(f.name, f.feature.table.name, f.shape) for f in stack.features)
            for stack in self.stacks
        )

    def count_entries(self, sizes: list[int]) -> tuple[int, ...]:
        return tuple([stack.count_entries(sizes) for stack in self.stacks])


def _plan_feature(feature: Feature, position: int, form: _Form) -> _PlannedFeature:
    name, given_shape, has_bags, has_weights = form
    if has_bags:
        shape, length = shape_of_bags(name, feature, given_shape, has_weights=has_weights)
        if length and feature.keep == "last":
            raise ValueError("The C++ keeps only the first ids of a sequence.")
        kind = _SEQUENCES if length else _POOLED
    else:
        shape, length = shape_of_array(name, feature, given_shape), 0
        kind = _ARRAY
    return _PlannedFeature(name, feature, position, kind, given_shape, shape, length, has_weights)


class _Layout:
    """Where each array of a batch lies in its buffer, given the padded size of each stack."""

    def __init__(self, plan: _Plan, sizes: tuple[int, ...]) -> None:
        entries = [
            stack.entries(size) if stack.features else None
            for stack, size in zip(plan.stacks, sizes, strict=True)
        ]
        sequence_lengths = {
            planned.name: jax.ShapeDtypeStruct(planned.given_shape, np.int32)
            for planned in plan.features
            if planned.form == _SEQUENCES
        }
        all_counts = jax.ShapeDtypeStruct((len(plan.features), 2), np.int32)
        self.spans, self.size = lay_out((entries, sequence_lengths, all_counts))

        packed, lengths, counts = self.spans
        stack_fields: list[int] = []
        feature_fields: list[int] = []
        for stack, size, spans in zip(plan.stacks, sizes, packed, strict=True):
            if stack.features:
                stack_fields += (len(stack.features), size, *map(_start, spans))
            for planned in stack.features:
                feature = planned.feature
                feature_fields += (
                    planned.form,
                    COMBINERS.index(feature.combiner),
                    stack.stack.first_rows[feature.table.name],
                    feature.table.rows,
                    feature.on_invalid == "zero",
                    planned.sequence_length,
                    _start(lengths.get(planned.name)),
                    counts.start + 2 * planned.position,
                )
        #: A `StackSpec` for each stack that has features, and a `FeatureSpec` for each of those.
        self.stack_specs = _as_int64(stack_fields)
        self.stack_count = sum(spans is not None for spans in packed)
        self.feature_specs = _as_int64(feature_fields)


_plan = functools.lru_cache(_CACHED_SHAPES)(_Plan)
_layout = functools.lru_cache(_CACHED_SHAPES)(_Layout)


def _address(array: HostArray) -> int:
    try:
        # This takes a third of the time, but only for an array that is contiguous and writable.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type,unused-ignore]
    except (TypeError, ValueError):
        return array.ctypes.data


def _start(span: Span | None) -> int:
    return _ABSENT if span is None else span.start


def _as_int64(fields: list[int]) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)
