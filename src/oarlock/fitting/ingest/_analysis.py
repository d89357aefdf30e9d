"""Completes a schema with what the labels show: spreads, crosses, and giveaway columns."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.fitting.ingest._effects import Effects
from oarlock.fitting.ingest._giveaways import giveaways
from oarlock.models.schema._crosses import Cross
from oarlock.models.schema._curves import PIECES, Curve
from oarlock.models.schema._labels import Binary, Quantity
from oarlock.models.schema._schema import Schema
from oarlock.models.schema._views import Category

#: Bags are not measured, and no field is quite shut off.
_SPREAD_OF_BAGS, _LEAST_SPREAD = 0.3, 0.02
_CLASSES_MEASURED = 4
#: A curve is crossed by its pieces, and by runs of this many.
_COARSE = 4


class Findings(NamedTuple):
    """Plain JSON, so that one process can find them for all."""

    spreads: list[float]
    crosses: list[Any]
    giveaways: list[str]


def analyse(
    schema: Schema,
    sample: Chunk,
    weights: NDArray[Any],
    with_crosses: bool,
    periods: NDArray[Any] | None = None,
    passing: Collection[int] = (),
) -> Findings:
    """Finds the crosses, the spreads of the effects, and the columns that give the label away.

    Args:
        sample, weights: Rows that no model is validated on, since their labels are fitted here.
        periods: If the model is for later rows, a small number for each row's stretch of time.
        passing: The fields not to cross, since no later row will have their values.
    """
    ids, slot_weights, positions = schema.parts(sample)
    fields, labels = schema.fields(ids, positions), schema.label.encode(sample[schema.label.column])
    measured = [n for n, ids in enumerate(fields) if ids.ndim == 1]
    targets = [labels]
    if not isinstance(schema.label, Binary | Quantity):
        commonest = np.argsort(-np.bincount(labels.astype(int), weights), kind="stable")
        targets = [labels == number for number in commonest[:_CLASSES_MEASURED]]
    is_binary = not isinstance(schema.label, Quantity)
    fits = [Effects(target, is_binary, weights, periods) for target in targets]
    for fit in fits:
        fit.fit([fields[n] for n in measured])
    factors, names = _factors(schema, fields)
    lasting = {factor: own for factor, own in factors.items() if factor[0] not in passing}
    crosses = fits[0].cross(lasting, names) if with_crosses else []
    found = [fit.spreads() for fit in fits]
    spreads = np.full(len(fields), _SPREAD_OF_BAGS)
    spreads[measured] = np.max([own[: len(measured)] for own in found], 0)
    spreads = np.maximum([*spreads, *found[0][len(measured) :]], _LEAST_SPREAD)
    suspects = giveaways(schema, fields, slot_weights, targets)
    return Findings(spreads.round(3).tolist(), crosses, suspects)


def completed(schema: Schema, sample: Chunk, findings: Findings) -> Schema:
    fields = _fields(schema, sample) if findings.crosses else []
    crosses = [
        Cross.fit([(f, n) for f, n in factors], fields, spread)
        for factors, spread in zip(findings.crosses, findings.spreads[len(fields) :], strict=False)
    ]
    return schema.replace(crosses=crosses, spreads=findings.spreads)


def _fields(schema: Schema, sample: Chunk) -> list[Any]:
    ids, _, positions = schema.parts(sample)
    return schema.fields(ids, positions)


def _factors(schema: Schema, fields: list[Any]) -> tuple[dict[tuple[int, int], Any], list[int]]:
    """What may be crossed, and a number for each field that is the same if they say the same."""
    names = [schema.name_of(n) for n in range(len(fields))]
    factors = {(n, 1): fields[n] for n in range(schema.singles)}
    short = {v.column for v in schema.views if isinstance(v, Category) and v.rows <= 2 * PIECES}
    for n, curve in enumerate(schema.curves, len(schema.views)):
        if isinstance(curve, Curve):
            if len(curve.knots) > PIECES // _COARSE or curve.column not in short:
                factors[n, _COARSE] = fields[n] // _COARSE
            if curve.column not in short:
                factors[n, 1] = fields[n]
    return factors, [names.index(name) for name in names]
