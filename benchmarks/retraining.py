"""Follows a log through time, and scores three ways to keep a model on each next period.

    python benchmarks/retraining.py flights FLIGHTS_CSV
    python benchmarks/retraining.py movielens ML_100K_FOLDER

`make retraining` fetches both and runs this. All three ways start from one fit on the history:

- stale: that model is never retrained.
- chain: each period's rows alone retrain the model of the period before.
- scratch: each period has a new fit on all rows so far.

No setting is given but the label.
"""

import argparse
import contextlib
import datetime
import io
import itertools
import shutil
import tempfile
import warnings
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import oarlock as ol

WAYS = "stale", "chain", "scratch"
SECONDS_PER_WEEK = 7 * 86_400


def cut(table: pa.Table, column: str, starts: list) -> list[pa.Table]:
    """The rows from each of `starts` up to the next."""
    times = pc.field(column)
    return [table.filter((times >= a) & (times < b)) for a, b in itertools.pairwise(starts)]


def flights(path: Path) -> tuple[str, list[pa.Table]]:
    """March to May 2013, and then each day of June."""
    starts = [datetime.date(2013, 3, 1)]
    starts += [datetime.date(2013, 6, 1) + datetime.timedelta(day) for day in range(31)]
    return "late", cut(pyarrow.csv.read_csv(path), "date", starts)


def movielens(folder: Path) -> tuple[str, list[pa.Table]]:
    """The first 14 weeks of GroupLens's MovieLens 100K, and then each of the other 17."""

    def read(part: str) -> pa.Table:
        options = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False)
        table = pyarrow.csv.read_csv(folder / f"ml-100k.{part}", parse_options=options)
        return table.rename_columns([name.partition(":")[0] for name in table.column_names])

    database = duckdb.connect()
    for part in "inter", "user", "item":
        database.register(f"{part}s", read(part))
    table = database.sql("""
        SELECT (rating >= 4)::INTEGER AS liked, replace(class, ' ', '|') AS genres,
            * EXCLUDE (rating, class)
        FROM inters JOIN users USING (user_id) JOIN items USING (item_id)
        ORDER BY timestamp, user_id, item_id
    """).to_arrow_table()
    first = table["timestamp"][0].as_py()
    starts = [first + week * SECONDS_PER_WEEK for week in (0, *range(14, 32))]
    return "liked", cut(table, "timestamp", starts)


def follow(label: str, parts: list[pa.Table], folder: Path, seed: int) -> list[dict]:
    """`parts` has the history and then the periods. The last one is only scored."""
    stale = ol.fit(parts[0], label, out=folder / "0", seed=seed)
    records = []
    for number in range(1, len(parts) - 1):
        previous, out = folder / str(number - 1), folder / str(number)
        chain = ol.fit(parts[number], init_from=previous, out=out, seed=seed)
        shutil.rmtree(previous)
        scratch = ol.fit(pa.concat_tables(parts[: number + 1]), label, seed=seed)
        record = {"rows": len(parts[number + 1]), "kept": chain.validation["kept"]}
        for way, model in zip(WAYS, (stale, chain, scratch), strict=True):
            scores = model.evaluate(parts[number + 1])
            record[way] = {
                "log_loss": scores["log_loss"],
                "auc": scores["auc"],
                "reported_auc": model.validation["auc"],
                "steps": model.validation["total_steps"],
            }
        record["chain"]["recent_auc"] = chain.validation["recent_auc"]
        records.append(record)
        figures = (f"{way} {record[way]['log_loss']:.4f} {record[way]['auc']:.3f}" for way in WAYS)
        reported = f"the chain reported {record['chain']['reported_auc']:.3f}"
        print(f"{number:2}", *figures, reported, sep="   ", flush=True)
        for text in chain.validation["warnings"]:
            print(f"     {text}")
    return records


def summarise(records: list[dict]) -> None:
    """Each period counts by the rows that it is scored on."""

    def series(way: str, name: str) -> np.ndarray:
        return np.array([record[way][name] for record in records])

    def mean(way: str, name: str) -> float:
        return np.average(series(way, name), weights=[record["rows"] for record in records])

    print(f"\nOver {len(records)} periods:")
    for way in WAYS:
        print(f"  {way:8} log-loss {mean(way, 'log_loss'):.4f}, AUC {mean(way, 'auc'):.4f}")
    stale, chain, scratch = (mean(way, "log_loss") for way in WAYS)
    steps = series("chain", "steps").sum() / series("scratch", "steps").sum()
    print(
        f"The log-loss falls by {stale - chain:.4f} in the chain and by {stale - scratch:.4f} from "
        f"scratch. That is {(stale - chain) / (stale - scratch):.0%}, in {steps:.1%} of the steps."
    )
    refused = sum(record["kept"] == "previous" for record in records)
    print(f"The chain kept the previous model {refused} times.")
    between = np.abs(np.diff(series("chain", "auc"))).mean()
    print(f"The chain's AUC changes by {between:.4f} from one period to the next.")
    print("The mean distance of a reported AUC from the next period's, and the same with its sign:")
    for way, name in (
        ("chain", "reported_auc"),
        ("chain", "recent_auc"),
        ("scratch", "reported_auc"),
    ):
        errors = series(way, name) - series(way, "auc")
        print(f"  {way:8} {name:13} {np.abs(errors).mean():.4f}  {errors.mean():+.4f}")


def main() -> None:
    logs = {"flights": flights, "movielens": movielens}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", choices=logs)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # A retrain's warnings are printed beside its figures.
    warnings.simplefilter("ignore", UserWarning)
    label, parts = logs[arguments.log](arguments.path)
    # Every period has new ids, and the notes on those would bury the figures.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        summarise(follow(label, parts, Path(folder), arguments.seed))


if __name__ == "__main__":
    main()
