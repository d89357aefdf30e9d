"""FBGEMM's table-batched embedding with its fused Adagrad, which is what TorchRec runs.

As a script it serves one instance over standard input and output, so that PyTorch can live in an
environment of its own.
"""

import os
import pickle
import sys

import numpy as np
from timing import Timed
from workloads import GRADIENT_SCALE, INITIAL_ACCUMULATOR, LEARNING_RATE, Workload


class FBGEMM:
    """A step is forward and backward. Its ids arrive already joined, which ours do not."""

    def __init__(self, workload: Workload):
        import torch
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.torch = torch
        spec = (workload.rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * workload.tables,
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=0.0,
        )
        for table, weights in enumerate(self.module.split_embedding_weights()):
            weights.copy_(torch.from_numpy(workload.weights(table)))
            self.module.split_optimizer_states()[table][0].fill_(INITIAL_ACCUMULATOR)
        self.offsets = torch.arange(workload.tables * workload.batch + 1) * workload.ids_per_bag

    def inputs(self, batch):
        return self.torch.from_numpy(batch.ravel())

    def step(self, ids):
        vectors = self.module(ids, self.offsets)
        vectors.backward(vectors.detach() * GRADIENT_SCALE)

    def rows(self, table, ids):
        weights = self.module.split_embedding_weights()[table]
        accumulator = self.module.split_optimizer_states()[table][0]
        return np.stack([weights[ids].numpy(), accumulator[ids].numpy()])


def serve() -> None:
    # Libraries print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    workload = pickle.load(sys.stdin.buffer)
    side = Timed(FBGEMM(workload), workload)
    while request := pickle.load(sys.stdin.buffer):
        pickle.dump(getattr(side, request[0])(*request[1:]), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
