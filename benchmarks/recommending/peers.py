"""RecTools' SASRec on Beauty, and implicit's ALS on Gowalla. Each needs an environment of its own.

python benchmarks/recommending/peers.py beauty EPOCHS    # with rectools[torch]
python benchmarks/recommending/peers.py gowalla          # with implicit
"""

import sys
import time

import logs
import numpy as np


def sasrec(training, k):
    import pandas as pd
    from rectools import Columns
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    events = {
        Columns.User: training["user"],
        Columns.Item: training["item"],
        Columns.Weight: 1.0,
        Columns.Datetime: pd.to_datetime(training["time"], unit="D"),
    }
    dataset = Dataset.construct(pd.DataFrame(events))
    model = SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=64,
        session_max_len=50,
        dropout_rate=0.2,
        loss="sampled_softmax",
        n_negatives=256,
        epochs=int(sys.argv[2]),
    )
    model.fit(dataset)
    yield
    top = model.recommend(np.unique(training["user"]), dataset, k, filter_viewed=True)
    yield top.groupby(Columns.User)[Columns.Item].apply(list).to_dict()


def als(training, k):
    import implicit
    import scipy.sparse
    import threadpoolctl

    threadpoolctl.threadpool_limits(1, "blas")
    ones = np.ones(len(training["user"]), np.float32)
    matrix = scipy.sparse.csr_matrix((ones, (training["user"], training["item"])))
    model = implicit.als.AlternatingLeastSquares(
        factors=128, regularization=30, alpha=30, random_state=0
    )
    model.fit(matrix, show_progress=False)
    yield
    yield model.recommend(np.arange(matrix.shape[0]), matrix, N=k)[0]


peer, read, k = {"beauty": (sasrec, logs.beauty, 10), "gowalla": (als, logs.gowalla, 20)}[
    sys.argv[1]
]
training, test = read()
stages = peer(training, k)
start, cpu = time.perf_counter(), time.process_time()
next(stages)
print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU.")
lists = next(stages)
users, firsts = np.unique(test["user"], return_index=True)
gains = 1 / np.log2(np.arange(k) + 2)
figures = []
for user, relevant in zip(users, np.split(test["item"], firsts[1:]), strict=True):
    is_hit = np.isin(lists[user], relevant)
    figures.append((is_hit.sum() / len(relevant), is_hit @ gains / gains[: len(relevant)].sum()))
print("recall {:.4f}, NDCG {:.4f}".format(*np.mean(figures, 0)))
