"""Has TensorFlow write checkpoints, and TensorFlow's own reading of them, in FOLDER/expected.npz.

It runs in an environment with tensorflow-cpu and tf_keras. The tests' files come from

    python benchmarks/tensorflow_checkpoints.py tests/training/tensorflow

With --large it adds a table of 1 GB in 64 parts and an index of many blocks. To compare those too:

    OARLOCK_TEST_TENSORFLOW=FOLDER pytest tests/storage/test_tensorflow.py
"""

import os
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf

RNG = np.random.default_rng(0)
v1, tpu = tf.compat.v1, tf.tpu.experimental.embedding
#: tests/storage/test_tensorflow.py takes the third of these steps.
BATCHES = [[0, 3, 3], [1, 3, 5], [3, 4, 5]]


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def estimator():
    """By name, with a partitioned table and Adam's slots, after the second and third steps."""
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.fixed_size_partitioner(3)
        table = v1.get_variable(
            "items", (7, 4), None, v1.random_normal_initializer(seed=0), partitioner=parts
        )
        w = v1.get_variable("dense/kernel", initializer=normal(4))
        ids = v1.placeholder(tf.int32, [None])
        vectors = v1.nn.embedding_lookup(table, ids, partition_strategy="div")
        loss = tf.reduce_mean(tf.square(tf.tensordot(vectors, w, 1) - 1))
        step = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
        saver = v1.train.Saver(save_relative_paths=True)
        session.run(v1.global_variables_initializer())
        for number, batch in enumerate(BATCHES, 1):
            session.run(step, {ids: batch})
            if number > 1:
                yield saver.save(session, "estimator/model.ckpt", number, write_meta_graph=False)


def objects():
    """By path, with the TPU engine's tables and slots, a vocabulary, and every dtype."""
    table = tpu.TableConfig(5, 4, name="items", optimizer=tpu.Adagrad(0.1))
    embedding = tpu.TPUEmbeddingForServing({"item": tpu.FeatureConfig(table)}, tpu.Adagrad(0.1))
    embedding.build()
    words = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    words.insert(["", "café", "x" * 200], tf.range(3, dtype=tf.int64))
    names = "bfloat16 bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64"
    dtypes = [*names.split(), "uint8", "uint16", "uint32", "uint64"]
    values = {name: tf.Variable(tf.cast(abs(normal(2, 3)) * 9, name)) for name in dtypes}
    values |= {"scalar": tf.Variable(2.5), "empty": tf.Variable(normal(0, 3))}
    position = iter(tf.data.Dataset.range(3))
    saved = tf.train.Checkpoint(embedding=embedding, words=words, values=values, position=position)
    yield saved.write("objects/ckpt")


def shards():
    """Several data files, between which a table is cut."""
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    saved = tf.train.Checkpoint(long=tf.Variable(normal(200, 2)), wide=tf.Variable(normal(2, 200)))
    yield saved.write("shards/ckpt", options)


def saved_model():
    module = tf.Module()
    module.table = tf.Variable(normal(3, 2))
    tf.saved_model.save(module, "saved_model")
    for name in "saved_model.pb", "fingerprint.pb":
        Path("saved_model", name).unlink()
    yield "saved_model/variables/variables"


def large():
    os.makedirs("large", exist_ok=True)
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("table", (4_000_000, 64), partitioner=v1.fixed_size_partitioner(64))
        v1.get_variable("columns", (5, 900), partitioner=v1.fixed_size_partitioner(30, axis=1))
        for number in range(1500):
            v1.get_variable(f"{number}/{'long' * 50}", initializer=normal(2))
        session.run(v1.global_variables_initializer())
        yield v1.train.Saver(sharded=True).save(session, "large/ckpt", write_meta_graph=False)


if __name__ == "__main__":
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    expected = {}
    for write in estimator, objects, shards, saved_model, *[large] * ("--large" in sys.argv):
        for prefix in list(write()):
            reader = tf.train.load_checkpoint(prefix)
            for name, dtype in reader.get_variable_to_dtype_map().items():
                if dtype != tf.variant and name != "_CHECKPOINTABLE_OBJECT_GRAPH":
                    # NumPy's files hold neither objects nor bfloat16.
                    plain = {tf.string: bytes, tf.bfloat16: np.float32}.get(dtype)
                    values = np.asarray(reader.get_tensor(name), plain)
                    expected[f"{prefix}:{dtype.name}:{name}"] = values
    np.savez("expected.npz", **expected)
