"""TorchRec, and the FBGEMM kernels that it runs on. They live in an environment of their own."""

import dataclasses
import os

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from workloads import (
    GRADIENT_SCALE,
    INITIAL_ACCUMULATOR,
    LEARNING_RATE,
    NUMBERS,
    Workload,
    as_keys,
    dlrm_batches,
    dlrm_layers,
)

_RULES = {
    "Adagrad": ops.OptimType.EXACT_ADAGRAD,
    "RowwiseAdagrad": ops.OptimType.EXACT_ROWWISE_ADAGRAD,
    "SGD": ops.OptimType.EXACT_SGD,
}


def _start(module, workload: Workload) -> None:
    for table, weights in enumerate(module.split_embedding_weights()):
        weights.copy_(torch.from_numpy(workload.weights(table)))
    for slots in module.split_optimizer_states():
        for slot in slots:
            slot.fill_(INITIAL_ACCUMULATOR)


def _rows(module, table, ids):
    slots = module.split_optimizer_states()
    arrays = [module.split_embedding_weights()[table], *(slots[table] if slots else [])]
    return np.column_stack([array[ids].numpy() for array in arrays])


class FBGEMM:
    """A step is forward and backward. Its ids arrive joined and with offsets, which ours do not.

    It has nothing like `l2`, and runs without.
    """

    def __init__(self, workload: Workload):
        self.workload = workload
        spec = (workload.rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * workload.tables,
            optimizer=_RULES[workload.rule or "SGD"],
            learning_rate=LEARNING_RATE,
            eps=0.0,
        )
        _start(self.module, workload)

    def inputs(self, batch):
        offsets = np.r_[0, self.workload.lengths(batch).cumsum()]
        return torch.from_numpy(batch.ravel()), torch.from_numpy(offsets)

    def step(self, inputs):
        with torch.set_grad_enabled(bool(self.workload.rule)):
            vectors = self.module(*inputs)
        if self.workload.rule:
            vectors.backward(vectors.detach() * GRADIENT_SCALE)

    def vectors(self, batch):
        return self.module(*self.inputs(batch)).detach().numpy()

    def rows(self, table, ids):
        return _rows(self.module, table, ids)


class ManagedCollisions:
    """TorchRec's managed-collision modules turn keys into rows, for the step of `FBGEMM`."""

    def __init__(self, workload: Workload):
        import torchrec
        from torchrec.modules import mc_modules

        self.jagged = torchrec.KeyedJaggedTensor.from_lengths_sync
        self.workload = workload
        self.names = [f"t{i:02}" for i in range(workload.tables)]
        self.tables = FBGEMM(dataclasses.replace(workload, rows=workload.capacity))
        size = {"num_embeddings": workload.capacity, "embedding_dim": workload.dim}
        self.maps = mc_modules.ManagedCollisionCollection(
            {
                name: mc_modules.MCHManagedCollisionModule(
                    zch_size=workload.capacity,
                    device=torch.device("cpu"),
                    eviction_policy=mc_modules.DistanceLFU_EvictionPolicy(),
                    eviction_interval=int(os.environ["EVICTION_INTERVAL"]),
                    input_hash_size=2**63 - 1,
                )
                for name in self.names
            },
            [torchrec.EmbeddingBagConfig(name=n, feature_names=[n], **size) for n in self.names],
        )

    def inputs(self, batch):
        lengths = torch.from_numpy(self.workload.lengths(batch).ravel())
        return self.jagged(self.names, torch.from_numpy(as_keys(batch).ravel()), lengths)

    def step(self, keys):
        self.tables.step((self.maps(keys).values(), keys.offsets()))
        weights = self.tables.module.split_embedding_weights()
        slots = self.tables.module.split_optimizer_states()
        for table, rows in enumerate(self.maps.evict().values()):
            if rows is not None:
                weights[table][rows] = torch.rand(len(rows), self.workload.dim) - 0.5
                slots[table][0][rows] = INITIAL_ACCUMULATOR


class TorchRec:
    """Its own DLRM, with fused tables and PyTorch's fused Adagrad for the rest."""

    def __init__(self, workload: Workload):
        import torchrec
        from torchrec.models.dlrm import DLRM
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

        self.jagged = torchrec.KeyedJaggedTensor.from_lengths_sync
        self.workload, self.batches, self.losses = workload, dlrm_batches(workload), []
        self.names = [f"t{i:02}" for i in range(workload.tables)]
        size = {"num_embeddings": workload.rows, "embedding_dim": workload.dim}
        tables = FusedEmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(name=n, feature_names=[n], **size) for n in self.names],
            torch.optim.Adagrad,
            {"lr": LEARNING_RATE, "eps": 0.0},
        )
        self.model = DLRM(tables, NUMBERS, [128, workload.dim], [256, 128, 1])
        self.module = tables._emb_modules[0]._emb_module
        _start(self.module, workload)
        start = dlrm_layers(workload)
        self.layers = [m for m in self.model.modules() if isinstance(m, torch.nn.Linear)]
        for layer, values in zip(self.layers, start["bottom"] + start["top"], strict=True):
            layer.weight.data.copy_(torch.from_numpy(values["w"].T))
            layer.bias.data.copy_(torch.from_numpy(values["b"]))
        self.optimizer = torch.optim.Adagrad(
            [p for layer in self.layers for p in layer.parameters()],
            LEARNING_RATE,
            initial_accumulator_value=INITIAL_ACCUMULATOR,
            eps=0.0,
            fused=True,
        )

    def inputs(self, batch):
        lengths = torch.from_numpy(self.workload.lengths(batch["ids"]).ravel())
        ids = self.jagged(self.names, torch.from_numpy(batch["ids"].ravel()), lengths)
        return torch.from_numpy(batch["numbers"]), ids, torch.from_numpy(batch["label"])

    def step(self, inputs):
        numbers, ids, label = inputs
        self.optimizer.zero_grad()
        logits = self.model(numbers, ids)[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())

    def learnt(self, ids):
        dense = [layer.weight.detach().numpy().T for layer in self.layers]
        return self.losses, dense, self.module.split_embedding_weights()[0][ids].numpy()
