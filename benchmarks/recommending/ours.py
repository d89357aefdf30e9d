"""Trains a recommender with no settings, and measures it on the whole catalogue."""

import argparse
import time

import logs

import oarlock as ol

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=logs.TASKS)
parser.add_argument("--out", help="Keeps the run in this folder.")
flags = parser.parse_args()
task = logs.TASKS[flags.task]()

start, cpu = time.perf_counter(), time.process_time()
time_column = "time" if task.has_order else None
model = ol.fit(task.training, user="user", item="item", time=time_column, out=flags.out)
print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU.")
print(model.validation)

users = list(logs.grouped(task.test))
later = logs.grouped(task.later)
top = model.recommend(users, task.k, histories=[later.get(user, []) for user in users])
print("Oarlock:", logs.figures(logs.grouped(top), task))
