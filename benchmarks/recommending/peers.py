"""Trains and measures the most popular items, implicit's ALS, or RecTools' SASRec.

It needs an environment of its own, with the packages of requirements.txt in this folder.
"""

import argparse
import logging
import math
import time
import warnings

import logs
import numpy as np
import scipy.sparse


def known_events(task):
    return {name: np.append(task.training[name], task.later[name]) for name in task.training}


def as_matrix(events, task):
    """Users x items, with a 1 for each event."""
    shape = [max(part[name].max(initial=0) for part in task[:3]) + 1 for name in ("user", "item")]
    ones = np.ones(len(events["user"]), np.float32)
    return scipy.sparse.csr_matrix((ones, (events["user"], events["item"])), shape)


def popular(task, flags):
    ranked = np.argsort(-np.bincount(task.training["item"]), kind="stable")
    seen = as_matrix(known_events(task), task)
    lists = {}
    for user in logs.grouped(task.test):
        had = seen[user].indices
        candidates = ranked[: len(had) + task.k]
        lists[user] = candidates[~np.isin(candidates, had)][: task.k]
    print("Most popular:", logs.figures(lists, task))


def als(task, flags):
    import implicit
    import threadpoolctl

    threadpoolctl.threadpool_limits(1, "blas")
    matrix = as_matrix(task.training, task)
    model = implicit.als.AlternatingLeastSquares(
        flags.factors, flags.regularization, flags.alpha, random_state=0
    )
    start, cpu = time.perf_counter(), time.process_time()
    model.fit(matrix, show_progress=False)
    times = f"{time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU"
    lists, _ = model.recommend(
        np.arange(matrix.shape[0]), as_matrix(known_events(task), task), N=task.k
    )
    print(f"ALS, trained in {times}:", logs.figures(lists, task))


def sasrec(task, flags):
    """Measures after each epoch and at the time limit. The clock stands still meanwhile."""
    import pandas as pd
    import pytorch_lightning as lightning
    from rectools import Columns
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def as_dataset(events):
        columns = {
            Columns.User: events["user"],
            Columns.Item: events["item"],
            Columns.Weight: 1.0,
            Columns.Datetime: pd.to_datetime(events["time"], unit="D"),
        }
        return Dataset.construct(pd.DataFrame(columns))

    known = as_dataset(known_events(task))
    start, cpu = time.perf_counter(), time.process_time()

    class Measuring(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            nonlocal start, cpu
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
            trainer.should_stop = seconds >= flags.seconds
            if not (trainer.should_stop or trainer.is_last_batch):
                return
            # RecTools recommends only from a model whose `fit` has returned.
            model.is_fitted = True
            top = model.recommend(np.unique(task.test["user"]), known, task.k, filter_viewed=True)
            module.train()
            lists = logs.grouped({"user": top[Columns.User], "item": top[Columns.Item]})
            print(
                f"SASRec after {trainer.global_step / trainer.num_training_batches:.2f} epochs, "
                f"{seconds:.0f} s, {cpu_seconds:.0f} s of CPU: {logs.figures(lists, task)}",
                flush=True,
            )
            start, cpu = time.perf_counter() - seconds, time.process_time() - cpu_seconds

    def make_trainer():
        return lightning.Trainer(
            max_epochs=flags.epochs,
            callbacks=[Measuring()],
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    lightning.seed_everything(0, verbose=False)
    # The blocks, length, dropout and negatives are those of the published sampled softmax.
    model = SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=64,
        session_max_len=flags.history,
        dropout_rate=0.2,
        loss=flags.loss,
        n_negatives=256,
        get_trainer_func=make_trainer,
    )
    model.fit(as_dataset(task.training))


PEERS = {"popular": popular, "als": als, "sasrec": sasrec}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("peer", choices=PEERS)
parser.add_argument("task", choices=logs.TASKS)
of_als = parser.add_argument_group("ALS")
of_als.add_argument("--factors", type=int, default=128)
of_als.add_argument("--regularization", type=float, default=30)
of_als.add_argument("--alpha", type=float, default=30)
of_sasrec = parser.add_argument_group("SASRec")
of_sasrec.add_argument("--seconds", type=float, default=math.inf, help="Limits the training time.")
of_sasrec.add_argument("--epochs", type=int, default=100)
of_sasrec.add_argument("--history", type=int, default=50)
of_sasrec.add_argument("--loss", choices=["sampled_softmax", "softmax"], default="sampled_softmax")
flags = parser.parse_args()
PEERS[flags.peer](logs.TASKS[flags.task](), flags)
