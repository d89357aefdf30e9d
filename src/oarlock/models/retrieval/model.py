"""A trained recommender. It needs no trainer: it has each item's vector and each user's history."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn, Self

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base import notices
from oarlock._base.bags import Bags, filtered, owners, positions, starts_of
from oarlock._base.batches import take
from oarlock._base.checks import check_choice, check_integer
from oarlock._base.options import option
from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, JsonObject, PyTree
from oarlock.data.cells import Cells, Floats, Integers, Mask
from oarlock.data.in_memory import ColumnLike
from oarlock.data.sources import Data
from oarlock.models.retrieval import metrics
from oarlock.models.retrieval.events import (
    UNKNOWN,
    Columns,
    Vocabulary,
    as_cells,
    by_user,
    distinct,
    read_files,
)
from oarlock.models.retrieval.network import Network, newest, summed
from oarlock.models.retrieval.ranking import CHUNK_SIZES, MAX_SCORES, NO_ITEM, Catalogue, Lists
from oarlock.runtime.batching import by_chunks
from oarlock.storage import exports
from oarlock.storage.exports import Export, Rows

#: The key of an export's description that only a recommender has.
KIND = "recommender"
#: The columns that a table of results has beside the user's and the item's.
RANK, SCORE, POPULAR, SIMILAR = "rank", "score", "popular", "similar"

_MOST_USERS = 8192

_after_history = jax.jit(Network.after_history, static_argnums=0)


class Audience(NamedTuple):
    """The users whom items are recommended to."""

    #: Each one's number among the model's users, or `UNKNOWN`.
    users: Integers
    #: The numbers of the items that each has had since training, the oldest first.
    later: Bags | None = None


class Ranked(NamedTuple):
    """The lists of a part of an audience."""

    #: Positions in the audience.
    rows: Integers
    lists: Lists
    #: For each row, whether it has no history and so has got the popular items.
    is_popular: Mask


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Recommender:
    """What `oarlock.fit` and `oarlock.load` return for a log of events.

    Its public methods are `recommend`, `similar`, `vectors`, `evaluate` and `export`. They take ids
    either as numbers or as text, so 7 and "7" are the same id.

    Attributes:
        columns: The names of the log's `user`, `item` and `time`.
        validation: What `oarlock train --json` prints.
    """

    columns: Columns
    network: Network
    params: PyTree
    users: Vocabulary
    items: Vocabulary
    #: Each user's items, the oldest first.
    histories: Bags
    #: For each of those events, whether it is from a broken day. The network does not read such an
    #: event, but its item still counts as had.
    is_set_aside: Mask
    #: How many users have had each item.
    counts: Integers
    #: [items, dim + 1]: a vector of length 1, and then a bias for the item's popularity.
    item_vectors: Floats
    #: [users, dim], from the users' own columns, or None if they have none.
    user_vectors: Floats | None
    validation: JsonObject

    def recommend(
        self,
        users: ColumnLike | None = None,
        k: int = 10,
        *,
        histories: Sequence[ColumnLike] | None = None,
        candidates: ColumnLike | None = None,
        include_seen: bool = False,
    ) -> dict[str, HostArray]:
        """Lists the best items of the whole catalogue for each user.

        Args:
            users: The users' ids. If this and `histories` are both None, every user of the training
                data gets a list.
            k: How many items each user gets. A list is shorter if fewer items are left.
            histories: For each user, the items had since training, the oldest first. Without
                `users`, each is the whole history of a new user. Unknown items are passed over.
            candidates: The only items to choose from.
            include_seen: Whether a user may get items that are in that user's history.

        Returns:
            A table, as a dict of arrays with a row for each item of each list: the user's column
            (or else the position in `histories`), the item's, "rank" from 1, "score", and
            "popular". That is true where a user has no history, and so gets the items that most
            users have had, with their number as the score.

        Raises:
            ValueError: If `k` is below 1, if `users` and `histories` differ in length, or if no
                candidate is known.
        """
        later = None if histories is None else self._read_histories(histories)
        if users is not None:
            numbers = self.users.find(as_cells(self.columns.user, users))
            names = _as_given(users)
        elif later is not None:
            names = np.arange(len(later.lengths))
            numbers = np.full(len(names), UNKNOWN, np.int32)
        else:
            names = self.users.values
            numbers = np.arange(len(names), dtype=np.int32)
        if later is not None and len(later.lengths) != len(names):
            raise ValueError(f"There are {len(names)} users, but {len(later.lengths)} histories.")
        allowed = None if candidates is None else as_cells(self.columns.item, candidates)
        parts = self.rank(Audience(numbers, later), k, allowed, include_seen)
        tables = [self.as_table(names, part) for part in parts]
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    def similar(self, items: ColumnLike, k: int = 10) -> dict[str, HostArray]:
        """Lists the other items whose vectors are closest to each item's.

        Args:
            items: The ids of the items to find similar ones for.
            k: How many similar items each gets. A list is shorter if the catalogue is.

        Returns:
            A table as `recommend` gives: the item's column, "similar", "rank", and the cosine as
            "score".

        Raises:
            ValueError: If `k` is below 1, or an item is unknown.
        """
        k = min(check_integer("k", k, 1), len(self.items))
        numbers = self.items.find(as_cells(self.columns.item, items))
        if (numbers == UNKNOWN).any():
            unknown = _as_given(items)[numbers == UNKNOWN].tolist()[0]
            raise ValueError(f"The model has no {self.columns.item!r} {unknown!r}.")
        queries = self.item_vectors[numbers]
        queries[:, -1] = 0
        lists = self._catalogue.best(queries, Bags(numbers, np.ones(len(numbers), int)), k)
        rows, ranks = np.nonzero(lists.items != NO_ITEM)
        return {
            self.columns.item: self.items.values[numbers[rows]],
            SIMILAR: self.items.values[lists.items[rows, ranks]],
            RANK: ranks + 1,
            SCORE: lists.scores[rows, ranks],
        }

    def vectors(self, column: str) -> tuple[HostArray, NDArray[np.float32]]:
        """Gives the vectors of all items or of all users, for FAISS or a vector database.

        The dot product of a user's vector and an item's is their score, so search by inner product.

        Args:
            column: The name of the item's column or of the user's. "item" and "user" work too.

        Returns:
            The ids, and a float32 array with a row for each.

        Raises:
            ValueError: If the column is neither.
        """
        is_item = {"user": False, "item": True, self.columns.user: False, self.columns.item: True}
        check_choice("column", column, list(is_item))
        if is_item[column]:
            return self.items.values.copy(), self.item_vectors.copy()
        queries = [self.user_queries(users) for users in _parts(len(self.users), _MOST_USERS)]
        return self.users.values.copy(), np.concatenate(queries)

    def evaluate(self, data: Data, k: int = 10, *, include_seen: bool = False) -> JsonObject:
        """Measures each user's list against that user's later items, beside the popular items.

        Args:
            data: Events that the model has not trained on: a table, or the names of files.
            k: The length of the lists, which are those of `recommend`.
            include_seen: As for `recommend`.

        Returns:
            What `oarlock evaluate --json` prints: "users", the means of "recall", "ndcg" and
            "hit_rate" over them, and under "popular" the same for the most popular items.

        Raises:
            ValueError: If `k` is below 1, or a column is absent.
        """
        users, items = read_files(data, [self.columns.user, self.columns.item])
        numbers = self.users.find(Cells(users.values, np.arange(len(users.values))))
        # An unknown item gets a number past the catalogue, so that it counts as a miss.
        relevant = distinct(
            by_user(users.codes, self.items.extended(items).find(items), len(numbers))
        )
        if count := np.count_nonzero(numbers == UNKNOWN):
            notices.inform(f"{count:,} users were not in training, and get the popular items.")
        if count := np.count_nonzero(relevant.values >= len(self.items)):
            notices.inform(f"{count:,} events have an unknown item, and count as misses.")
        seen = self._histories_of(Audience(numbers))
        pairs = [(owners(bags.lengths) << 32) + bags.values for bags in (relevant, seen)]
        if not include_seen and (count := np.count_nonzero(np.isin(pairs[0], pairs[1]))):
            notices.inform(
                f"{count:,} events repeat an item that the user has had, and count as misses. "
                f"To recommend such items too, pass {option('include_seen', True)}."
            )
        return self.measure(numbers, relevant, k, include_seen)

    def export(self, out: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Writes the model, with its users' histories, for `oarlock.load` and `oarlock serve`.

        Args:
            out: A new or empty folder, on a disk or in an object store.
            int8: Whether to store the vectors in 8 bits, with a scale for each row.

        Raises:
            ValueError: If `out` is in use, or if a weight is not finite.
        """
        tables = {"item": Rows(self.item_vectors)}
        if self.user_vectors is not None:
            tables["user"] = Rows(self.user_vectors)
        if int8:
            tables = {name: rows.as_int8() for name, rows in tables.items()}
        weights = by_name({"params": self.params})
        arrays = weights | self.users.arrays("users") | self.items.arrays("items")
        arrays |= {
            "histories/items": self.histories.values,
            "histories/lengths": self.histories.lengths,
            "histories/is_set_aside": self.is_set_aside,
            "counts": self.counts,
        }

        def program(given: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
            return self.network.after_history(_params_from(self.network, given), **batch)

        items = np.zeros((1, self.network.history, self.network.dim), np.float32)
        example = {"items": items, "users": items[:, 0], "mask": items[..., 0] == 0}
        description = {
            KIND: {"columns": self.columns._asdict(), "network": dataclasses.asdict(self.network)},
            "validation": self.validation,
        }
        exports.write(out, description, tables, arrays, exports.lowered(program, weights, example))

    def predict(self, rows: PyTree) -> NoReturn:
        """Raises a ValueError, since there is no label to predict."""
        raise ValueError("A recommender predicts no label. Use `recommend` in place of `predict`.")

    # The methods below are for the command, the server and training.

    @classmethod
    def from_export(cls, export: Export) -> Self:
        """Reads what `export` has written into memory, since a search reads every item."""

        def table(name: str) -> Floats:
            rows = export.table(name)
            return rows.take(np.arange(len(rows.values)))

        described = export.description[KIND]
        network = Network(**described["network"])
        arrays = export.params()
        return cls(
            Columns(**described["columns"]),
            network,
            _params_from(network, arrays),
            Vocabulary.from_arrays(arrays, "users"),
            Vocabulary.from_arrays(arrays, "items"),
            Bags(arrays["histories/items"], arrays["histories/lengths"]),
            arrays["histories/is_set_aside"],
            arrays["counts"],
            table("item"),
            table("user") if export.has_table("user") else None,
            export.description["validation"],
        )

    def rank(
        self, audience: Audience, k: int, candidates: Cells | None, include_seen: bool
    ) -> Iterator[Ranked]:
        """Yields the lists of an audience, a part at a time. There is always at least one part."""
        catalogue = self._catalogue if candidates is None else self._limited_to(candidates)
        k = min(check_integer("k", k, 1), len(catalogue))
        for rows in _parts(len(audience.users), min(_MOST_USERS, max(1, MAX_SCORES // k))):
            later = None if audience.later is None else take(audience.later, rows)
            users = audience.users[rows]
            left_out = self._left_out(Audience(users, later), include_seen)
            histories = self._histories_to_read(Audience(users, later))
            is_popular = histories.lengths == 0
            known = np.flatnonzero(~is_popular)
            queries = self._queries(users[known], take(histories, known))
            best = catalogue.best(queries, take(left_out, known), k)
            popular = catalogue.most_popular(take(left_out, np.flatnonzero(is_popular)), k)
            order = np.argsort(np.argsort(is_popular, kind="stable"))
            scores, items = (np.concatenate(x)[order] for x in zip(best, popular, strict=True))
            yield Ranked(rows, Lists(scores, items), is_popular)

    def as_table(self, names: HostArray, ranked: Ranked) -> dict[str, HostArray]:
        """Returns the columns of `recommend`. `names` has the ids of the whole audience."""
        rows, ranks = np.nonzero(ranked.lists.items != NO_ITEM)
        return {
            self.columns.user: names[ranked.rows[rows]],
            self.columns.item: self.items.values[ranked.lists.items[rows, ranks]],
            RANK: ranks + 1,
            SCORE: ranked.lists.scores[rows, ranks],
            POPULAR: ranked.is_popular[rows],
        }

    def measure(self, users: Integers, relevant: Bags, k: int, include_seen: bool) -> JsonObject:
        """Does the work of `evaluate`, for numbered users and their distinct numbered items."""
        of_model, of_popular = self.figures_by_user(users, relevant, k, include_seen)
        count = {"users": len(users)}
        return count | metrics.means_of(of_model) | {POPULAR: count | metrics.means_of(of_popular)}

    def figures_by_user(
        self, users: Integers, relevant: Bags, k: int, include_seen: bool
    ) -> tuple[Floats, Floats]:
        """Returns the rows that `measure` averages, for the model and for the popular items."""
        # Past the catalogue, a list gains nothing, but the best possible list could.
        width = min(check_integer("k", k, 1), max(len(self.items), int(relevant.lengths.max())))
        of_model, of_popular = [], []
        for rows, lists, _ in self.rank(Audience(users), k, None, include_seen):
            left_out = self._left_out(Audience(users[rows]), include_seen)
            popular = self._catalogue.most_popular(left_out, width)
            padding = ((0, 0), (0, width - lists.items.shape[1]))
            items = np.pad(lists.items, padding, constant_values=NO_ITEM)
            of_model.append(metrics.figures_by_user(items, take(relevant, rows)))
            of_popular.append(metrics.figures_by_user(popular.items, take(relevant, rows)))
        return np.concatenate(of_model), np.concatenate(of_popular)

    def user_queries(self, users: Integers) -> NDArray[np.float32]:
        """Returns the vectors of some numbered users, as `vectors` gives them."""
        return self._queries(users, self._histories_to_read(Audience(users)))

    def warm_up(self) -> None:
        """Compiles every program that `rank` can run without candidates."""
        item = np.flatnonzero(self.has_vector)[:1]
        for rows in CHUNK_SIZES:
            histories = Bags(np.repeat(item, rows), np.ones(rows, int))
            self._catalogue.warm_up(self._queries(np.full(rows, UNKNOWN), histories))

    @functools.cached_property
    def has_vector(self) -> Mask:
        """For each item, whether the weights know it. Those that a retrain has kept may not."""
        return np.any(self.item_vectors[:, :-1], axis=1)

    def numbered(self, items: Cells, lengths: Integers) -> Bags:
        """Returns histories as the numbers of those of their items that the model knows."""
        numbers = self.items.find(items)
        return filtered(Bags(numbers, lengths), numbers != UNKNOWN)

    @functools.cached_property
    def _catalogue(self) -> Catalogue:
        return Catalogue(self.item_vectors, self.counts)

    @functools.cached_property
    def _starts(self) -> Integers:
        return starts_of(self.histories.lengths)

    def _limited_to(self, candidates: Cells) -> Catalogue:
        numbers = self.items.find(candidates)
        if count := np.count_nonzero(numbers == UNKNOWN):
            notices.inform(f"{count:,} candidates are unknown to the model, and are left out.")
        if count == len(numbers):
            raise ValueError(f"None of the candidates is a {self.columns.item!r} of the model.")
        return Catalogue(self.item_vectors, self.counts, np.unique(numbers[numbers != UNKNOWN]))

    def _read_histories(self, histories: Sequence[ColumnLike]) -> Bags:
        if any(map(np.isscalar, histories)):
            raise ValueError('histories needs a list of items for each user, as in [["i1", "i9"]].')
        items = as_cells(self.columns.item, list(itertools.chain.from_iterable(histories)))
        later = self.numbered(items, np.array(list(map(len, histories)), int))
        if count := len(items) - len(later.values):
            notices.inform(f"Passed over {count:,} items of the histories, which are unknown.")
        return later

    def _histories_of(self, audience: Audience, with_set_aside: bool = True) -> Bags:
        users, later = audience
        lengths = np.where(users == UNKNOWN, 0, self.histories.lengths[users])
        events = positions(self._starts[users], lengths)
        stored = Bags(self.histories.values[events], lengths)
        if not with_set_aside:
            stored = filtered(stored, ~self.is_set_aside[events])
        if later is None:
            return stored
        rows = np.concatenate([owners(stored.lengths), owners(later.lengths)])
        return by_user(rows, np.concatenate([stored.values, later.values]), len(users))

    def _histories_to_read(self, audience: Audience) -> Bags:
        """Returns the events from which the network makes each user's vector."""
        histories = self._histories_of(audience, with_set_aside=False)
        return filtered(histories, self.has_vector[histories.values])

    def _left_out(self, audience: Audience, include_seen: bool) -> Bags:
        """Returns the items that each user must not get."""
        if include_seen:
            return Bags(np.zeros(0, np.int32), np.zeros(len(audience.users), int))
        return distinct(self._histories_of(audience))

    def _queries(self, users: Integers, histories: Bags) -> NDArray[np.float32]:
        """Returns a vector for each user, with a last 1 for the items' bias."""
        network = self.network
        queries = np.ones((len(users), network.dim + 1), np.float32)
        if not len(users):
            return queries
        vectors = self.item_vectors[:, :-1]
        own = np.zeros((len(users), network.dim), np.float32)
        if self.user_vectors is not None:
            own[users != UNKNOWN] = self.user_vectors[users[users != UNKNOWN]]
        items: Integers
        if network.family == "towers":
            # The sum of a history's vectors stands for a history of one item.
            vectors = summed(vectors, distinct(histories))
            items, mask = np.arange(len(users))[:, None], np.ones((len(users), 1), bool)
        else:
            items, mask = newest(histories, network.history)

        def run(rows: Integers) -> jax.Array:
            return _after_history(network, self.params, vectors[items[rows]], own[rows], mask[rows])

        queries[:, :-1] = by_chunks(run, len(users), max_rows=CHUNK_SIZES[-1])
        return queries


def _parts(count: int, size: int) -> list[Integers]:
    return np.split(np.arange(count), range(size, count, size))


def _as_given(ids: ColumnLike) -> HostArray:
    """The caller's ids as an array, without turning numbers beside text into text."""
    if hasattr(ids, "__array__"):
        return np.atleast_1d(np.asarray(ids))
    listed = [ids] if np.isscalar(ids) else list(ids)
    are_integers = all(isinstance(x, int | np.integer) and abs(int(x)) < 2**63 for x in listed)
    return np.array(listed, np.int64 if are_integers else object)


def _params_from(network: Network, arrays: PyTree) -> PyTree:
    template = network.init(0)
    leaves = [arrays[name] for name in by_name({"params": template})]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
