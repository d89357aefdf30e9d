"""Writes a recommender's lists to a file, a part at a time, for `oarlock recommend`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from oarlock._base import notices
from oarlock._base.bags import Bags
from oarlock.data.cells import TEXT, Cells
from oarlock.data.sources import ReadHints, check_destination, open_sources, open_writer
from oarlock.models.retrieval.events import NO_VALUES, UNKNOWN, Vocabulary, read_columns, times_of
from oarlock.models.retrieval.model import POPULAR, RANK, SCORE, Audience, Recommender
from oarlock.serving.scoring import check_is_no_input


def write_recommendations(
    model: Recommender,
    out: str,
    k: int,
    users: Sequence[str] = (),
    history: Sequence[str] = (),
    candidates: Sequence[str] = (),
    include_seen: bool = False,
) -> int:
    """Writes the table of `Recommender.recommend`, and returns the number of users.

    Args:
        model: The model that recommends.
        out: The CSV, TSV or Parquet file to write.
        k: The length of each list.
        users: Files with the user's column. Without any, the users are those of `history`, or else
            all that the model knows.
        history: Files of the events since training.
        candidates: Files with the item's column.
        include_seen: Whether a user may get items that are in that user's history.
    """
    check_destination(out)
    user, item, time = model.columns

    def read(files: Sequence[str], names: list[str], optional: str | None = None) -> list[Cells]:
        with open_sources(files, ReadHints(names)) as sources:
            check_is_no_input(out, sources)
            if optional is not None and all(optional in source for source in sources):
                names = [*names, optional]
            return read_columns(sources, names)

    events = read(history, [user, item], time) if history else []
    wanted = model.users
    if users or events:
        (listed, *_) = read(users, [user]) if users else events
        is_text = model.users.values.dtype == object
        wanted = Vocabulary(NO_VALUES.extended(listed).text, is_text)
    numbers = model.users.find(Cells(wanted.text, np.arange(len(wanted))))
    audience = Audience(numbers, _histories(model, wanted, *events) if events else None)
    allowed = read(candidates, [item])[0] if candidates else None

    types = {user: _type_of(wanted), item: _type_of(model.items)}
    schema = pa.schema(types | {RANK: pa.int64(), SCORE: pa.float32(), POPULAR: pa.bool_()})
    popular = 0
    with open_writer(out, schema) as write:
        for ranked in model.rank(audience, k, allowed, include_seen):
            write(pa.table(model.as_table(wanted.values, ranked), schema=schema))
            popular += int(ranked.is_popular.sum())
    if popular:
        notices.inform(f"{popular:,} users have no history, and got the popular items.")
    return len(wanted)


def _histories(
    model: Recommender, wanted: Vocabulary, users: Cells, items: Cells, times: Cells | None = None
) -> Bags:
    rows = wanted.find(users)
    when = np.zeros(len(rows)) if times is None else times_of(str(model.columns.time), times)
    order = np.lexsort((when, rows))
    order = order[rows[order] != UNKNOWN]
    later = model.numbered(items[order], np.bincount(rows[order], minlength=len(wanted)))
    if count := len(order) - len(later.values):
        notices.inform(f"Passed over {count:,} events of the history, whose items are unknown.")
    return later


def _type_of(vocabulary: Vocabulary) -> pa.DataType:
    return TEXT if vocabulary.values.dtype == object else pa.int64()
