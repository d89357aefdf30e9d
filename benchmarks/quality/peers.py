"""Test scores of logistic regression, LightGBM and CatBoost. Runs in the peers' environment.

python peers.py FOLDER SEEDS [TABLE...]    # adds to FOLDER/peers.jsonl

Each gets the preparation that its users would give it, and a tenth of the rows to stop or tune on.
That is the latest tenth if the test rows are later ones.
"""

import json
import sys
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def prepared(table: pd.DataFrame, ids: list[str]) -> pd.DataFrame:
    """Numbers and dates as floats, a flag for each genre, and the rest as categories."""
    columns = {}
    for name, values in table.items():
        numbers = pd.to_numeric(values, errors="coerce")
        if name not in ids and numbers.count() > 0.9 * values.count():
            columns[name] = numbers.astype(float)
            continue
        columns[name] = pd.Series(pd.factorize(values, use_na_sentinel=False)[0], dtype="category")
        if values.str.match(r"\d{4}-\d\d-\d\d").all():
            times = pd.to_datetime(values, utc=True)
            columns[f"{name} days"] = (times - times.min()) / pd.Timedelta(days=1)
            columns[f"{name} weekday"] = times.dt.day_of_week.astype(float)
            if times.dt.hour.any():
                columns[f"{name} hour"] = times.dt.hour.astype(float)
        if values.str.contains("|", regex=False).mean() > 0.1:
            columns |= {f"{name} {k}": v.astype(float) for k, v in values.str.get_dummies().items()}
    return pd.DataFrame(dict(enumerate(columns.values()))).rename(columns=str)


def logistic(x, y, train, held, test, seed, task):
    numbers = list(x.select_dtypes(float))
    buckets = {
        f"{name} bucket": pd.qcut(x[name], 16, labels=False, duplicates="drop") for name in numbers
    }
    x = x.fillna(x[numbers].median()).assign(**buckets)
    ids = [name for name in x if name not in numbers]
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ids), (StandardScaler(), numbers)
    )
    x = encoder.fit(x.iloc[train]).transform(x)
    models = [
        LogisticRegression(C=c, max_iter=300).fit(x[train], y[train]) for c in (0.03, 0.1, 0.3, 1)
    ]
    best = min(models, key=lambda model: log_loss(y[held], model.predict_proba(x[held])))
    return best.predict_proba(x[test])


def light(x, y, train, held, test, seed, task):
    settings = {"objective": task, "learning_rate": 0.05, "seed": seed}
    if task == "multiclass":
        settings["num_class"] = int(y.max()) + 1
    model = lightgbm.train(
        settings | {"verbose": -1, "num_threads": 1},
        lightgbm.Dataset(x.iloc[train], y[train]),
        num_boost_round=2000,
        valid_sets=[lightgbm.Dataset(x.iloc[held], y[held])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return model.predict(x.iloc[test])


def cat(x, y, train, held, test, seed, task):
    model_class = (
        catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    )
    model = model_class(
        cat_features=list(x.select_dtypes("category")),
        early_stopping_rounds=50,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(x.iloc[train], y[train], eval_set=(x.iloc[held], y[held]))
    return (model.predict if task == "regression" else model.predict_proba)(x.iloc[test])


def score(task, y, predictions):
    """The AUC for two classes, the log-loss for more, and the RMSE for a quantity."""
    if task == "binary":
        return roc_auc_score(y, predictions if predictions.ndim == 1 else predictions[:, 1])
    return (log_loss if task == "multiclass" else root_mean_squared_error)(y, predictions)


PEERS = {"logistic regression": logistic, "LightGBM": light, "CatBoost": cat}


def main(folder: Path, seeds: int, names: list[str]) -> None:
    tables, results = json.loads((folder / "tables.json").read_text()), folder / "peers.jsonl"
    results.touch()
    lines = results.read_text().splitlines()
    done = {(r["table"], r["seed"], r["model"]) for r in map(json.loads, lines)}
    for name in names or tables:
        parts = [pd.read_csv(folder / f"{name}.{p}.csv", dtype=str) for p in ("train", "test")]
        table = pd.concat(parts, ignore_index=True)
        task, labels = tables[name]["task"], table.pop("y")
        y = pd.factorize(labels)[0] if task == "multiclass" else labels.to_numpy(int)
        x, rows = prepared(table, tables[name]["ids"]), np.arange(len(parts[0]))
        test = np.arange(len(rows), len(y))
        for seed in range(seeds):
            shuffle = not tables[name].get("is_dated")
            strata = y[rows] if shuffle and task != "regression" else None
            train, held = train_test_split(
                rows, test_size=0.1, random_state=seed, shuffle=shuffle, stratify=strata
            )
            for model, peer in PEERS.items():
                if (name, seed, model) not in done and (task, peer) != ("regression", logistic):
                    value = score(task, y[test], peer(x, y, train, held, test, seed, task))
                    record = {"table": name, "seed": seed, "model": model, "score": value}
                    with results.open("a") as file:
                        print(json.dumps(record), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
