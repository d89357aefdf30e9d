"""Trains a recommender with no settings, and measures it on the whole catalogue.

python benchmarks/recommending/ours.py beauty|gowalla
"""

import sys
import time

import logs

import oarlock as ol

is_beauty = sys.argv[1] == "beauty"
training, test = logs.beauty() if is_beauty else logs.gowalla()
start, cpu = time.perf_counter(), time.process_time()
model = ol.fit(
    training,
    user="user",
    item="item",
    time="time" if is_beauty else None,
    out=(sys.argv[2:] or [None])[0],
)
print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU.")
print(model.validation)
print(model.evaluate(test, k=10 if is_beauty else 20))
