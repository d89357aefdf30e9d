"""The rate at which PyTorch and FBGEMM train the default DeepFM for the click log.

python in_torch.py '{"c1": ROWS, ...}'

Its batches are in memory, with ids as skewed as the log's. It has no `l2`, and its widths are whole
rows, as FBGEMM needs multiples of four: 15 and a linear weight for ids, and 3 and one for integers.
"""

import json
import sys
import time

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

BATCH, NUMBERS, KNOTS, WIDE, NARROW, STEPS = 2048, 13, 34, 16, 4, 150


class DeepFm(torch.nn.Module):
    def __init__(self, rows: list[int]) -> None:
        super().__init__()
        self.ids = len(rows) - NUMBERS
        widths = [WIDE] * self.ids + [NARROW] * NUMBERS
        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self.tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(n, width, *place) for n, width in zip(rows, widths, strict=True)],
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=0.05,
        )
        self.curves = torch.nn.Parameter(0.01 * torch.randn(NUMBERS, KNOTS, NARROW))
        components = self.ids * (WIDE - 1) + 2 * NUMBERS * (NARROW - 1)
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.mlp = torch.nn.Sequential(
            linear(components, 64), relu(), linear(64, 64), relu(), linear(64, 1)
        )

    def forward(self, ids, offsets, positions):
        wide, narrow = self.tables(ids, offsets).split([self.ids * WIDE, NUMBERS * NARROW], 1)
        ramps = (positions.T[..., None] - torch.arange(KNOTS)).clamp(0, 1)
        numeric = torch.bmm(ramps, self.curves).transpose(0, 1)
        wide = wide.reshape(BATCH, -1, WIDE)
        narrow = torch.cat([narrow.reshape(BATCH, -1, NARROW), numeric], 1)
        (wide, wide_linear), (narrow, narrow_linear) = (
            x.split([x.shape[2] - 1, 1], 2) for x in (wide, narrow)
        )
        flat = torch.cat([wide.flatten(1), narrow.flatten(1)], 1)
        sums = wide.sum(1) + torch.nn.functional.pad(narrow.sum(1), (0, WIDE - NARROW))
        pairs = 0.5 * (sums.square().sum(1) - flat.square().sum(1))
        return wide_linear.sum((1, 2)) + narrow_linear.sum((1, 2)) + pairs + self.mlp(flat)[:, 0]


def main(sizes: dict[str, int]) -> None:
    rows = [sizes[f"c{n}"] for n in [*range(1 + NUMBERS, 40), *range(1, 1 + NUMBERS)]]
    model = DeepFm(rows)
    optimizer = torch.optim.AdamW([model.curves, *model.mlp.parameters()], 0.006, fused=True)
    rng = np.random.default_rng(0)
    orders = [rng.permutation(n) for n in rows]
    offsets = torch.arange(len(rows) * BATCH + 1)
    times = []
    for _ in range(STEPS):
        ids = [order[(len(order) ** rng.random(BATCH)).astype(int) - 1] for order in orders]
        inputs = torch.from_numpy(np.concatenate(ids)), offsets, 32 * torch.rand(BATCH, NUMBERS)
        labels = (torch.rand(BATCH) < 0.27).float()
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(*inputs), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"median rows/s": round(BATCH / np.median(times))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
