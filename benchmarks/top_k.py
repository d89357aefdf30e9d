"""Times `Embedding.top_k` beside FAISS' flat index, over a million rows of width 64.

python benchmarks/top_k.py PYTHON_WITH_FAISS
"""

import json
import subprocess
import sys
import time

import numpy as np

ROWS, DIM, K = 1_000_000, 64, 10
#: By the number of queries, how often the search is repeated.
REPEATS = {1: 30, 1000: 3}


def ours(table):
    import jax

    import oarlock as ol

    embedding = ol.Embedding(ol.Feature(ol.Table("item", ROWS, DIM)))
    state = embedding.init(jax.random.key(0), weights={"item": table})
    return lambda queries: np.asarray(embedding.top_k(state, "item", queries, K)[1])


def flat_index(table):
    import faiss

    index = faiss.IndexFlatIP(DIM)
    index.add(table)
    return lambda queries: index.search(queries, K)[1]


def measure(build):
    rng = np.random.default_rng(0)
    search = build(rng.standard_normal((ROWS, DIM), np.float32))
    results = {}
    for count, repeats in REPEATS.items():
        queries = rng.standard_normal((count, DIM), np.float32)
        ids = search(queries)
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            search(queries)
            seconds.append(time.perf_counter() - start)
        results[str(count)] = float(np.median(seconds)), ids.tolist()
    return results


if sys.argv[1] == "--faiss":
    print(json.dumps(measure(flat_index)))
else:
    peer = json.loads(subprocess.check_output([sys.argv[1], __file__, "--faiss"]))
    for count, (seconds, ids) in measure(ours).items():
        peer_seconds, peer_ids = peer[count]
        print(
            f"{count:>5} queries: {seconds * 1e3:.1f} ms, FAISS {peer_seconds * 1e3:.1f} ms, "
            f"{np.mean(np.equal(ids, peer_ids)):.2%} of the ids agree"
        )
