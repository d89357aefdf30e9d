"""How a recommender learns from some events: its tables, its batches and its loss."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from oarlock import optim
from oarlock._base.bags import Bags, owners, positions, starts_of
from oarlock._base.batches import take
from oarlock._base.types import PyTree
from oarlock.data.cells import Floats, Integers
from oarlock.embedding import Embedding, Feature, Table
from oarlock.embedding.kernels.bits import mix
from oarlock.fitting.recommending._log import Log, Split
from oarlock.models.retrieval.events import distinct
from oarlock.models.retrieval.model import Recommender
from oarlock.models.retrieval.network import Family, Network, newest, summed, unit
from oarlock.models.retrieval.softmax import sampled_softmax
from oarlock.training import Loss, Trainer


class _Tuning(NamedTuple):
    #: Cosines are divided by this to make logits.
    temperature: float
    dropout: float
    events_per_step: int
    negatives: int
    #: The factor of the popularity term once training is over. Two towers learn rare items' few
    #: events by heart, and rank held-out events better if popular items get more weight.
    served_popularity: float


_TUNING: dict[Family, _Tuning] = {
    "sequence": _Tuning(
        temperature=0.1, dropout=0.3, events_per_step=2048, negatives=512, served_popularity=1
    ),
    "towers": _Tuning(
        temperature=0.07, dropout=0.3, events_per_step=4096, negatives=1024, served_popularity=2
    ),
}
_TABLE_LEARNING_RATE = 0.01
_DENSE_LEARNING_RATE = 0.002
_INITIAL_DEVIATION = 0.05
#: A cosine is bounded, so popularity has a term of its own: this times the log of an item's users.
_POPULARITY_WEIGHT = 0.3
#: Negatives are drawn in proportion to this power of an item's users.
_SAMPLING_POWER = 0.5
#: One in so many ids is hidden in a step, so that an item can be known by its columns alone. Users'
#: columns are hidden as often, since a history may come without a user.
_HIDDEN_EVERY = 4
#: A small log is gone through several times in an epoch, to give this many steps.
_FEWEST_STEPS = 16
#: In an epoch, a user gives at most this many times the median user's events, or else the second.
_MOST_EVENTS_OVER_MEDIAN, _MOST_EVENTS = 50, 1024
_VALIDATION_ROWS = 512

_ITEM_ROLES = ("events", "targets", "negatives")

#: From the step, the factor of all learning rates.
Schedule = Callable[[Array], Array]


class Side(NamedTuple):
    """The ids of the columns of each user or each item, and how many different ones there are."""

    bags: Bags
    rows: int


class Recipe:
    """One stage of training.

    Args:
        network: The dense part.
        log: Names the users and the items.
        histories: Those of its events that may be learned from.
        users: The users whose events make an epoch.
        side: By "user" or "item", their joined columns.
        seed: For the batches.
    """

    def __init__(
        self,
        network: Network,
        log: Log,
        histories: Bags,
        users: Integers,
        side: Mapping[str, Side],
        seed: int,
    ) -> None:
        self.network = network
        self._log = log
        self._histories = histories
        self._side = side
        self._seed = seed
        self._tuning = _TUNING[network.family]
        self._is_ordered = network.family == "sequence"
        self._counts = np.bincount(distinct(histories).values, minlength=len(log.items))
        weights = np.cumsum(self._counts**_SAMPLING_POWER)
        self._cumulative = weights / weights[-1]
        self._bias = (_POPULARITY_WEIGHT * np.log1p(self._counts)).astype(np.float32)
        # Taking the bias from the correction adds it to the logits.
        log_q = _SAMPLING_POWER * np.log(np.maximum(self._counts, 1)) - np.log(weights[-1])
        self._log_q = (log_q - self._bias).astype(np.float32)

        self._users = users[histories.lengths[users] > 1]
        if not len(self._users):
            raise ValueError("No user has two different events, so there is nothing to learn from.")
        # A sequence's last event is only a target.
        self._available = histories.lengths[self._users] - self._is_ordered
        most = max(_MOST_EVENTS, _MOST_EVENTS_OVER_MEDIAN * int(np.median(self._available)))
        self._taken = np.minimum(self._available, most)
        rows = math.ceil(self._taken.sum() / network.history)
        most_rows = max(1, self._tuning.events_per_step // network.history)
        self._batch_rows = min(most_rows, max(4, rows // _FEWEST_STEPS))
        self.steps_per_epoch = max(_FEWEST_STEPS, math.ceil(rows / self._batch_rows))

    def trainer(self, mesh: Mesh, schedule: Schedule, **options: PyTree) -> Trainer:
        """Builds a trainer. `options` are its further arguments."""
        dim = self.network.dim

        def table(name: str, rows: int, learning_rate: float, deviation: float) -> Table:
            optimizer = optim.Adam(lambda step: learning_rate * schedule(step))
            return Table(
                name, rows, dim, optimizer, initializer=jax.nn.initializers.normal(deviation)
            )

        items = table("item", len(self._counts), _TABLE_LEARNING_RATE, _INITIAL_DEVIATION)
        features = {role: Feature(items) for role in _ITEM_ROLES}
        if "item" in self._side:
            columns = table(
                "item_columns", self._side["item"].rows, _TABLE_LEARNING_RATE, _INITIAL_DEVIATION
            )
            features |= {f"{role}_columns": Feature(columns, "sqrtn") for role in _ITEM_ROLES}
        if "user" in self._side:
            columns = table("user_columns", self._side["user"].rows, _DENSE_LEARNING_RATE, 0)
            features["user_columns"] = Feature(columns, "sqrtn")
        return Trainer(
            self._loss,
            self.network.init(self._seed),
            optax.adam(lambda step: _DENSE_LEARNING_RATE * schedule(step)),
            embedding=Embedding(features, mesh),
            evaluation=self._evaluation,
            seed=self._seed,
            pad_batches=True,
            quiet=True,
            **options,
        )

    def epoch(self, number: int) -> Iterator[PyTree]:
        """Lays the users' events end to end in a random order, and cuts them into rows."""
        rng = np.random.default_rng([self._seed, 2, number])
        shape = (self.steps_per_epoch, self._batch_rows, self.network.history)
        size = math.prod(shape)
        passes = math.ceil(size / self._taken.sum())
        chosen = np.concatenate([rng.permutation(len(self._users)) for _ in range(passes)])
        chosen = chosen[: np.searchsorted(np.cumsum(self._taken[chosen]), size) + 1]
        lengths = self._taken[chosen]
        spare = self._available[chosen] - lengths
        skipped = spare if self._is_ordered else rng.integers(0, spare + 1)
        users = self._users[chosen]
        places = positions(starts_of(self._histories.lengths)[users] + skipped, lengths)
        turns = owners(lengths)
        if not self._is_ordered:
            places = places[np.argsort(turns + rng.random(len(turns)))]
        places, turns = (x[:size].reshape(-1, shape[2]) for x in (places, turns))
        items = self._histories.values
        for rows in rng.permutation(len(places)).reshape(shape[:2]):
            roles = {"events": items[places[rows]], "negatives": self._negatives(rng, len(rows))}
            if self._is_ordered:
                roles["targets"] = items[places[rows] + 1]
            yield self._batch(roles, users[turns[rows]]) | {"owners": turns[rows].astype(np.int32)}

    def validation_batches(self, split: Split) -> Iterator[PyTree]:
        """Yields the held-out users, each with the first of the items to be found."""
        rng = np.random.default_rng([self._seed, 3])
        targets = split.relevant.values[starts_of(split.relevant.lengths)]
        for start in range(0, len(split.users), _VALIDATION_ROWS):
            rows = np.arange(start, min(start + _VALIDATION_ROWS, len(split.users)))
            events, mask = newest(take(self._histories, split.users[rows]), self.network.history)
            roles = {
                "events": events,
                "targets": targets[rows],
                "negatives": self._negatives(rng, len(rows)),
            }
            yield self._batch(roles, split.users[rows]) | {"mask": mask, "row": rows}

    def model(self, trainer: Trainer) -> Recommender:
        """Copies a trainer's present weights. All processes call this together."""

        def weights(table: str) -> Floats:
            assert trainer.embedding is not None
            return np.asarray(trainer.embedding.weights(trainer.tables, table))

        def of_columns(role: str) -> Floats:
            bags = self._side[role].bags
            divisors = np.sqrt(np.maximum(bags.lengths, 1), dtype=np.float32)
            return summed(weights(f"{role}_columns"), bags) / divisors[:, None]

        # The row of an item without events still has its random start.
        items = weights("item") * (self._counts > 0)[:, None]
        if "item" in self._side:
            items += of_columns("item")
        bias = self._tuning.temperature * self._tuning.served_popularity * self._bias
        return Recommender(
            self._log.columns,
            self.network,
            jax.tree.map(np.array, trainer.params),
            self._log.users,
            self._log.items,
            self._histories,
            np.zeros(len(self._histories.values), bool),
            self._counts,
            np.column_stack([jax.jit(unit)(items), bias]),
            of_columns("user") if "user" in self._side else None,
            validation={},
        )

    def _negatives(self, rng: np.random.Generator, rows: int) -> Integers:
        """Each row brings some, and all rows share them."""
        wanted = min(self._tuning.negatives, 4 * len(self._counts))
        draws = rng.random((rows, math.ceil(wanted / max(rows, self._batch_rows))))
        return np.searchsorted(self._cumulative, draws, side="right")

    def _batch(self, roles: Mapping[str, Integers], users: Integers) -> dict[str, PyTree]:
        items = {role: numbers.astype(np.int32) for role, numbers in roles.items()}
        ids: dict[str, Integers | Bags] = dict(items)
        if "item" in self._side:
            ids |= {f"{role}_columns": self._bags("item", x) for role, x in items.items()}
        if "user" in self._side:
            ids["user_columns"] = self._bags("user", users)
        return {
            "ids": ids,
            "items": items,
            "log_q": {role: self._log_q[x] for role, x in items.items()},
        }

    def _bags(self, role: str, numbers: Integers) -> Bags:
        bags = self._side[role].bags
        lengths = bags.lengths[numbers]
        return Bags(
            bags.values[positions(self._side_starts[role][numbers.ravel()], lengths.ravel())],
            lengths,
        )

    @functools.cached_property
    def _side_starts(self) -> dict[str, Integers]:
        return {role: starts_of(side.bags.lengths) for role, side in self._side.items()}

    def _loss(self, params: PyTree, batch: PyTree, key: Array | None) -> Loss:
        assert key is not None
        dropout_key, hiding_key = jax.random.split(key)
        salt = jax.random.bits(hiding_key, (), jnp.uint32)
        items = _item_vectors(batch, salt)
        turns = batch["owners"]
        users = jnp.zeros((1, 1, 1))
        if "user" in self._side:
            users = batch["vectors"]["user_columns"] * ~_is_hidden(turns, ~salt)
        queries = self.network.at_every_event(
            params, items["events"], users, turns, self._tuning.dropout, dropout_key
        )
        if self._is_ordered:
            return Loss(self._cross_entropy(queries, items, "targets", batch))
        has_company = (turns[:, :, None] == turns[:, None, :]).sum(2) > 1
        return Loss(self._cross_entropy(queries, items, "events", batch), has_company)

    def _evaluation(self, params: PyTree, batch: PyTree) -> tuple[Array, Array]:
        items = _item_vectors(batch, None)
        users = batch["vectors"]["user_columns"] if "user" in self._side else jnp.zeros((1, 1))
        queries = self.network.after_history(params, items["events"], users, batch["mask"])
        return self._cross_entropy(queries, items, "targets", batch), batch["row"]

    def _cross_entropy(
        self, queries: Array, items: Mapping[str, Array], role: str, batch: PyTree
    ) -> Array:
        return sampled_softmax(
            queries / self._tuning.temperature,
            items[role],
            items["negatives"],
            target_ids=batch["items"][role],
            negative_ids=batch["items"]["negatives"],
            target_log_q=batch["log_q"][role],
            negative_log_q=jnp.where(
                batch["is_real"][:, None], batch["log_q"]["negatives"], jnp.inf
            ),
        )


def _item_vectors(batch: PyTree, salt: Array | None) -> dict[str, Array]:
    """The item tower: an item's own row, plus those of its columns' values."""
    items = {}
    for role, numbers in batch["items"].items():
        vectors = batch["vectors"][role]
        columns = batch["vectors"].get(f"{role}_columns")
        if columns is not None and salt is not None:
            vectors *= ~(_is_hidden(numbers, salt) & columns.any(-1, keepdims=True))
        items[role] = unit(vectors if columns is None else vectors + columns)
    return items


def _is_hidden(numbers: Array, salt: Array) -> Array:
    """Chooses some numbers at random, each in all of its places. It adds a last axis of 1."""
    return (mix(numbers.astype(jnp.uint32) ^ salt) % _HIDDEN_EVERY == 0)[..., None]
