"""A job that a TOML file describes by the sizes of its tables, for planning without data."""

from collections import Counter
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic
from pydantic import Field, PositiveInt

from oarlock import optim
from oarlock._base.checks import check_choice, check_format_version, suggest
from oarlock._base.remote import Location
from oarlock.cost.traffic import DEFAULT_SKEW, Traffic
from oarlock.embedding import Feature, Table
from oarlock.models._heads import losses
from oarlock.models.ranking._design import VIEWS
from oarlock.models.ranking._interactions import TOWERS
from oarlock.models.ranking._network import Network, Shape
from oarlock.models.schema._curves import PIECES

_FORMAT_VERSION = 1
_MOST_TABLES = 4096
_OPTIMIZERS = {
    name.lower(): getattr(optim, name)
    for name in optim.__all__
    if name not in ("Optimizer", "Slot")
}


class _Tables(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """`Table` checks the sizes, and names the table whose size is wrong."""

    name: Annotated[str, Field(min_length=1)]
    rows: int
    dim: int
    count: Annotated[int, Field(ge=1, le=_MOST_TABLES)] = 1
    ids_per_example: float = 1
    optimizer: str = "Adagrad"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    sharding: Literal["replicated", "table", "rows", "columns"] | None = None

    def tables(self) -> list[Table]:
        rule = self.optimizer.lower()
        check_choice(f"Table {self.name!r}: optimizer", rule, [*_OPTIMIZERS, "none"])
        optimizer = None if rule == "none" else _OPTIMIZERS[rule](0.01)
        names = [f"{self.name}{n}" for n in range(self.count)] if self.count > 1 else [self.name]
        options: Any = {"sharding": self.sharding, "dtype": self.dtype}
        return [Table(name, self.rows, self.dim, optimizer, **options) for name in names]


class _Job(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    batch_size: PositiveInt
    model: str = "dlrm"
    hidden: list[Annotated[int, Field(ge=1, le=2**16)]] = Field(default=[128, 128], max_length=100)
    numbers: Annotated[int, Field(ge=0, le=_MOST_TABLES)] = 0
    skew: float = DEFAULT_SKEW
    tables: list[_Tables] = Field(min_length=1)


def listed_job(path: Location, values: dict[str, Any]) -> tuple[dict[str, Feature], Traffic]:
    check_format_version(path, values.pop("format_version", _FORMAT_VERSION), _FORMAT_VERSION)
    try:
        return _described(_Job.model_validate(values))
    except pydantic.ValidationError as error:
        raise ValueError(f"{path}: {_explained(error.errors())}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _explained(errors: list[Any]) -> str:
    # A misspelled setting is also a missing one.
    first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    name = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
    if first["type"] == "extra_forbidden":
        known = (_Tables if len(first["loc"]) > 1 else _Job).model_fields
        return f"there is no setting {name!r}. {suggest(first['loc'][-1], known)}"
    if first["type"] == "missing":
        return f"it must give {name}."
    return f"{name} is {first['input']!r:.200}. {first['msg']}."


def _described(job: _Job) -> tuple[dict[str, Feature], Traffic]:
    check_choice("model", job.model, TOWERS)
    if (count := sum(entry.count for entry in job.tables)) > _MOST_TABLES:
        raise ValueError(f"it has {count:,} tables, over the limit of {_MOST_TABLES:,}.")
    features, ids = {}, {}
    for entry in job.tables:
        for table in entry.tables():
            if table.name in features:
                raise ValueError(f"two tables are named {table.name!r}. Rename one.")
            features[table.name], ids[table.name] = Feature(table, "sum"), entry.ids_per_example
    dims = Counter(feature.table.dim for feature in features.values())
    return features, Traffic(
        batch_size=job.batch_size,
        ids_per_example=ids,
        skew=job.skew,
        dense=lambda rows: _dense_step(job, dims, rows),
    )


def _dense_step(job: _Job, dims: Counter[int], rows: int) -> tuple[Any, ...]:
    """A ready model on the pooled vectors. Narrower ones are first projected to the widest."""
    width, optimizer = max(dims), optax.adam(1e-3)
    shape = Shape(
        model=job.model if width > 1 else "linear",
        dim=width - 1,
        hidden=tuple(job.hidden),
        members=1,
        outputs=1,
        singles=dims.total(),
        bags=(),
        curves=job.numbers,
        pieces=PIECES,
        spreads=(1.0,) * (dims.total() + job.numbers),
    )

    def loss(params: Any, vectors: Any, batch: Any) -> jax.Array:
        network, maps = params
        fields = [x @ maps[dim] if dim in maps else x for dim, x in vectors.items()]
        outputs = network(batch | {"vectors": {VIEWS: jnp.concatenate(fields, 1)}})
        return losses("binary", outputs, batch["label"]).mean()

    def step(params: Any, state: Any, vectors: Any, batch: Any) -> Any:
        grads, vector_grads = jax.grad(loss, (0, 1))(params, vectors, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, vector_grads

    def floats(*sizes: int) -> Any:
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    network = jax.eval_shape(lambda: Network(jax.random.key(0), shape))
    params = network, {dim: floats(dim, width) for dim in dims if dim < width}
    vectors = {dim: floats(rows, count, dim) for dim, count in dims.items()}
    columns = {"weights": 0, "positions": job.numbers, "label": 1}
    batch = {name: floats(rows, count) for name, count in columns.items()}
    return step, params, jax.eval_shape(optimizer.init, params), vectors, batch
