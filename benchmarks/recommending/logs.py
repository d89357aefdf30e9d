"""The public logs, and the measure of any recommender's lists on them.

`OARLOCK_TEST_DATA` names the folder with Beauty and Gowalla. `make recommending` fetches MovieLens.
"""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MOVIELENS = Path(__file__).parents[2] / "build/movielens/recbole/dataset_example/ml-100k"


class Task(NamedTuple):
    """Each part is a dict of the columns "user", "item" and "time", sorted by user and time."""

    training: dict
    #: Events that are not trained on, but are known when the lists are made. There may be none.
    later: dict
    test: dict
    k: int
    has_order: bool


def _lines(name):
    """A line is a user, and then that user's items."""
    with gzip.open(Path(os.environ["OARLOCK_TEST_DATA"], name), "rt") as file:
        return [np.array(line.split(), int) for line in file]


def _events(lines, part=slice(None)):
    items = [line[1:][part] for line in lines]
    return {
        "user": np.repeat([line[0] for line in lines], list(map(len, items))),
        "item": np.concatenate(items),
        "time": np.concatenate([np.arange(len(line) - 1)[part] for line in lines]),
    }


def _last_item_is_test(lines, untrained):
    """The `untrained` events before each user's last are known, but not trained on."""
    end = -1 - untrained
    parts = slice(end), slice(end, -1), slice(-1, None)
    return Task(*(_events(lines, part) for part in parts), k=10, has_order=True)


def beauty():
    """Each user's last item is the test, and all the others are trained on."""
    return _last_item_is_test(_lines("beauty.txt.gz"), untrained=0)


def beauty_as_published():
    """The published protocol, which does not train on the validation event, the last but one."""
    return _last_item_is_test(_lines("beauty.txt.gz"), untrained=1)


def gowalla():
    """LightGCN's split. The events have no order, so their "time" means nothing."""
    training, test = _lines("gowalla.train.txt.gz"), _lines("gowalla.test.txt.gz")
    return Task(_events(training), _events(training, slice(0)), _events(test), 20, has_order=False)


def _movielens_lines():
    """Every rating is an event."""
    users, items, _, times = np.loadtxt(_MOVIELENS / "ml-100k.inter", int, skiprows=1).T
    order = np.lexsort((times, users))
    by_user = grouped({"user": users[order], "item": items[order]})
    return [np.append(user, had) for user, had in by_user.items()]


def movielens():
    """MovieLens 100k. Each user's last item is the test."""
    return _last_item_is_test(_movielens_lines(), untrained=0)


def movielens_without_order():
    """MovieLens 100k. A random fifth of the events is the test."""
    events = _events(_movielens_lines())
    is_test = np.random.default_rng(0).random(len(events["user"])) < 0.2
    parts = (
        {name: x[rows] for name, x in events.items()} for rows in (~is_test, slice(0), is_test)
    )
    return Task(*parts, k=20, has_order=False)


TASKS = {
    "beauty": beauty,
    "beauty-as-published": beauty_as_published,
    "gowalla": gowalla,
    "movielens": movielens,
    "movielens-without-order": movielens_without_order,
}


def grouped(events):
    """Returns each user's items. A user's rows must be next to each other."""
    users, items = np.asarray(events["user"]), np.asarray(events["item"])
    firsts = np.flatnonzero(np.diff(users, prepend=-1))
    return dict(zip(users[firsts].tolist(), np.split(items, firsts)[1:], strict=True))


def figures(lists, task):
    """Measures each user's list of items. With one test item each, recall is the hit rate."""
    gains = 1 / np.log2(np.arange(task.k) + 2)
    by_user = []
    for user, relevant in grouped(task.test).items():
        is_hit = np.isin(lists[user], relevant)
        ideal = gains[: len(relevant)].sum()
        by_user.append((is_hit.sum() / len(relevant), is_hit @ gains / ideal))
    recall, ndcg = np.mean(by_user, 0)
    name = "HR" if task.has_order else "Recall"
    return f"{name}@{task.k} {recall:.4f}, NDCG@{task.k} {ndcg:.4f}"
