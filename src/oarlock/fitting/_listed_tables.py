"""Reads a job that a TOML file describes by the sizes of its tables, for planning without data."""

import functools
from collections import Counter
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic
from pydantic import Field, PositiveInt

from oarlock import optim
from oarlock._base.checks import check_choice, check_format_version
from oarlock._base.remote import Location
from oarlock._base.types import JsonObject, PyTree
from oarlock.cost.traffic import DEFAULT_SKEW, Traffic
from oarlock.embedding import Feature, Table
from oarlock.fitting._invalid_settings import describe_invalid
from oarlock.fitting._ranker import dense_step
from oarlock.fitting.ingest import LABEL
from oarlock.models.heads import BinaryHead
from oarlock.models.ranking.families import FAMILIES
from oarlock.models.ranking.layout import MAIN_STACK, Input
from oarlock.models.ranking.network import Network, NetworkSpec
from oarlock.models.schema import POSITIONS, ModelConstants

_FORMAT_VERSION = 1
_MAX_TABLES = 4096
_OPTIMIZERS = {
    name.lower(): getattr(optim, name)
    for name in optim.__all__
    if name not in ("Optimizer", "Slot")
}


class _TableEntry(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """One of the file's [[tables]], which stands for `count` equal tables.

    The sizes are checked by `Table`, whose errors name the table.
    """

    name: Annotated[str, Field(min_length=1)]
    rows: int
    dim: int
    count: Annotated[int, Field(ge=1, le=_MAX_TABLES)] = 1
    ids_per_example: float = 1
    optimizer: str = "Adagrad"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    sharding: Literal["replicated", "table", "rows", "columns"] | None = None

    def tables(self) -> list[Table]:
        kind = self.optimizer.lower()
        check_choice(f"Table {self.name!r}: optimizer", kind, [*_OPTIMIZERS, "none"])
        # The learning rate changes no cost.
        optimizer = None if kind == "none" else _OPTIMIZERS[kind](0.01)
        names = [f"{self.name}{n}" for n in range(self.count)] if self.count > 1 else [self.name]
        return [
            Table(name, self.rows, self.dim, optimizer, sharding=self.sharding, dtype=self.dtype)
            for name in names
        ]


class _ListedJob(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """The whole file."""

    batch_size: PositiveInt
    model: str = "dlrm"
    hidden: list[Annotated[int, Field(ge=1, le=2**16)]] = Field(default=[128, 128], max_length=100)
    #: How many numeric features there are.
    numbers: Annotated[int, Field(ge=0, le=_MAX_TABLES)] = 0
    skew: float = DEFAULT_SKEW
    tables: list[_TableEntry] = Field(min_length=1)


def read_listed_tables(path: Location, values: JsonObject) -> tuple[dict[str, Feature], Traffic]:
    """Returns the features and the traffic of the job that a file's parsed `values` describe."""
    check_format_version(path, values.pop("format_version", _FORMAT_VERSION), _FORMAT_VERSION)
    try:
        return _describe(_ListedJob.model_validate(values))
    except pydantic.ValidationError as error:
        raise ValueError(f"{path}: {_explain(error)}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _explain(error: pydantic.ValidationError) -> str:
    # A misspelled setting is also a missing one, and the spelling is what to point out.
    errors = error.errors()
    details = next((x for x in errors if x["type"] == "extra_forbidden"), errors[0])
    steps = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"]]
    known = _TableEntry.model_fields if len(steps) > 1 else _ListedJob.model_fields
    return describe_invalid(details, "".join(steps).removeprefix("."), known)


def _describe(job: _ListedJob) -> tuple[dict[str, Feature], Traffic]:
    check_choice("model", job.model, FAMILIES)
    count = sum(entry.count for entry in job.tables)
    if count > _MAX_TABLES:
        raise ValueError(f"it has {count:,} tables, over the limit of {_MAX_TABLES:,}.")
    features = {}
    ids_per_example = {}
    for entry in job.tables:
        for table in entry.tables():
            if table.name in features:
                raise ValueError(f"two tables are named {table.name!r}. Rename one.")
            features[table.name] = Feature(table, "sum")
            ids_per_example[table.name] = entry.ids_per_example
    tables_by_dim = Counter(feature.table.dim for feature in features.values())
    traffic = Traffic(
        batch_size=job.batch_size,
        ids_per_example=ids_per_example,
        skew=job.skew,
        dense=functools.partial(_dense_step, job, tables_by_dim),
    )
    return features, traffic


def _dense_step(job: _ListedJob, tables_by_dim: Counter[int], rows: int) -> tuple[PyTree, ...]:
    """Describes a ready model on the pooled vectors. Narrow ones are projected to the widest."""
    width = max(tables_by_dim)
    # One column of each vector is its linear weight. To the network, they are like one sequence.
    dim = width - 1 if FAMILIES[job.model].interaction else 0
    width = dim + 1
    count = tables_by_dim.total()
    spec = NetworkSpec(
        family=job.model if dim else "linear",
        hidden=tuple(job.hidden),
        members=1,
        outputs=1,
        inputs=(Input(0, MAIN_STACK, MAIN_STACK, MAIN_STACK, dim, range(count), None, count),),
        num_numeric=job.numbers,
        numeric_dim=dim,
        prior_stds=(1.0,) * (tables_by_dim.total() + job.numbers),
        constants=ModelConstants(),
    )

    def loss(
        params: tuple[Network, dict[int, jax.Array]],
        vectors: dict[int, jax.Array],
        batch: dict[str, PyTree],
    ) -> jax.Array:
        network, projections = params
        fields = [x @ projections[dim] if dim != width else x for dim, x in vectors.items()]
        outputs = network({MAIN_STACK: jnp.concatenate(fields, 1)}, batch[POSITIONS])
        return BinaryHead.loss(outputs, batch[LABEL]).mean()

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    network = jax.eval_shape(lambda: Network(jax.random.key(0), spec))
    projections = {dim: floats(dim, width) for dim in tables_by_dim if dim != width}
    vectors = {dim: floats(rows, count, dim) for dim, count in tables_by_dim.items()}
    batch = {
        POSITIONS: floats(rows, job.numbers),
        LABEL: floats(rows, 1),
    }
    return dense_step(loss, optax.adam(1e-3), (network, projections), vectors, batch)
