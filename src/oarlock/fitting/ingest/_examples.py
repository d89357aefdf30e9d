"""A job's rows, encoded once, for training and for validation."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.data._piles import Piles
from oarlock.data._shelf import Shelf
from oarlock.fitting._evidence import Counter
from oarlock.fitting.ingest._split import HELD, TRAINED, Folds
from oarlock.models.schema._schema import Encoded, Schema
from oarlock.models.schema._surprises import Surprises
from oarlock.serving._measures import LabelTotals


class Part(NamedTuple):
    """Some rows, and what has been decided of each."""

    chunk: Chunk
    folds: Folds
    weights: NDArray[Any]
    #: A factor on the weights in training alone.
    recency: NDArray[Any] | float = 1.0


@dataclass(frozen=True)
class Examples:
    training: Piles
    validation: Piles
    #: Of the training rows, of those among them that judge no member, and of the validation rows.
    trained: LabelTotals
    unjudged: LabelTotals
    validated: LabelTotals
    #: Of the training rows.
    counter: Counter

    @property
    def overlap(self) -> bool:
        """Whether the validation rows are training rows too, for the other members."""
        return self.unjudged.weight < self.trained.weight


def encode(
    schema: Schema,
    parts: Iterable[Part],
    sizes: tuple[int, int],
    seed: int,
    shelf: Shelf,
    note: Callable[[str], None],
    for_validation: Callable[[Chunk, Encoded], None] | None = None,
) -> Examples:
    """Encodes each row once, and puts it with the training rows, the validation rows or both.

    Args:
        sizes: Bounds on the rows for training, and on those for validation.
        for_validation: Changes validation rows in place, given their cells.
    """
    label, surprises = schema.label, Surprises(schema, of_training=True)
    totals = LabelTotals(label), LabelTotals(label), LabelTotals(label)
    piles = Piles(shelf, sizes[0], seed), Piles(shelf, sizes[1], None)
    examples = Examples(*piles, *totals, Counter(schema))

    def add(part: Part, encoded: Encoded) -> None:
        chunk, folds, weights, recency = part
        surprises.add(chunk, encoded)
        labels = label.encode(chunk[label.column])
        encoded |= {"label": labels, "weight": weights.astype("f4"), "fold": folds.astype("i4")}
        is_trained, is_judged = folds != HELD, folds != TRAINED
        if is_trained.any():
            in_training = weights * recency * is_trained
            examples.training.add(encoded | {"weight": in_training.astype("f4")}, is_trained)
            examples.counter.add(encoded, in_training)
            examples.trained.add(labels, weights * is_trained)
            examples.unjudged.add(labels, weights * ~is_judged)
        if is_judged.any():
            judged = {name: values[is_judged] for name, values in encoded.items()}
            if for_validation:
                for_validation({name: cells[is_judged] for name, cells in chunk.items()}, judged)
            examples.validation.add(judged, is_judged[is_judged])
            examples.validated.add(labels, weights * is_judged)

    # One chunk is written while the next is encoded.
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for part in parts:
            encoded = schema.encode(part.chunk)
            writing.result()
            writing = writer.submit(add, part, encoded)
        writing.result()
    for text in surprises.notes():
        note(text)
    return examples
