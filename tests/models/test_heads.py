import jax
import numpy as np
import pytest

from oarlock.models.evaluation import Evaluator, LabelTotals
from oarlock.models.heads import BinaryHead, MulticlassHead, RegressionHead, infer_head
from tests.data.tables import cells


def inferred(values, task=None, positive=None):
    return infer_head("y", lambda: [cells(values)[:1], cells(values)[1:]], task, positive)


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 0],
        [1, -1, -1],
        ["+1", -1, -1],
        ["Yes", "no", "NO"],
        ["true", "false", "false"],
        [2, 1, 1],
        [10, 9, 9],
        ["spam", "ham", "Ham"],
    ],
    ids=str,
)
def test_two_classes_however_they_are_spelled(values):
    assert inferred(values).encode(cells(values)).tolist() == [1, 0, 0]


def test_a_saved_label_reads_other_spellings_and_refuses_other_classes():
    label = inferred([1, 1, 0])
    assert label.encode(cells(["no", "yes", -1])).tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="value '2'"):
        label.encode(cells([1, 2]))
    assert inferred(["a", "a", "b"], positive="a").positive == "a"
    assert inferred([1, -1], positive="-1").encode(cells([1, -1])).tolist() == [0, 1]


def test_classes_are_sorted_and_named_by_their_usual_spelling():
    assert inferred([10, 9, 2] * 2).names == ["2", "9", "10"]
    label = inferred(["cat", "Dog", "Dog", "dog", "CAT", "cat", "eel", "eel"])
    assert label.names == ["Dog", "cat", "eel"]
    assert label.encode(cells(["EEL", "dog"])).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("values", "task"),
    [([0.5, 1, 7], None), (range(10**9, 10**9 + 30), None), ([1, 2], "regression")],
)
def test_a_quantity_is_scaled_and_comes_back(values, task):
    label = inferred(values, task)
    encoded = label.encode(cells(values))
    assert (encoded.mean(), encoded.std()) == pytest.approx((0, 2), abs=1e-3)
    np.testing.assert_allclose(label.decode(encoded), values, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        ([0, 1] * 50 + ["clicked"], None, "'clicked' is in only 1 of its rows"),
        ([0, 1] * 5000 + [2, 2], None, "task='multiclass'"),
        ([0.5, 1.5, 2, "high"], None, "a quantity, but has the value 'high'"),
        ([f"c{i}" for i in range(2000)] * 2, None, "limit of 256"),
        ([1, 2, 3] * 2, "binary", "needs two classes, but it has 3"),
        ([1e200, -1e200, 0.5], None, "Rescale"),
    ],
)
def test_a_doubtful_label_is_refused(values, task, message):
    with pytest.raises(ValueError, match=message):
        inferred(values, task)


HEADS = {
    "binary": BinaryHead("y", "0", "1"),
    "multiclass": MulticlassHead("y", ["a", "b", "c"]),
    "regression": RegressionHead("y", mean=5, unit=2),
}


def plain_loss(task, outputs, label):
    """The loss of one vector of outputs, by its textbook formula."""
    if task == "regression":
        return (outputs[0] - label) ** 2 / 8
    logits = np.append(np.float64(0), outputs) if task == "binary" else outputs
    return np.logaddexp.reduce(logits) - logits[int(label)]


@pytest.mark.parametrize("task", HEADS)
def test_the_loss_and_its_curvature_follow_their_formulas(task):
    head = HEADS[task]
    labels = np.float32([0, 1, 1, 0])
    # Four rows and two members, of which one is very sure of itself.
    outputs = np.random.default_rng(0).normal(size=(4, 2, head.num_outputs)).astype(np.float32)
    outputs[:, 1] *= 100
    expected = [
        [plain_loss(task, member.astype(float), label) for member in row]
        for row, label in zip(outputs, labels, strict=True)
    ]
    losses = jax.jit(head.loss)(outputs, labels[:, None])
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-6)
    hessian = jax.jit(jax.hessian(head.loss))(outputs[0, 0], labels[0])
    curvature = jax.jit(head.loss_curvature)(outputs[0, 0])
    np.testing.assert_allclose(curvature, np.diag(hessian), rtol=1e-5)


@pytest.mark.parametrize("task", HEADS)
def test_the_initial_bias_gets_the_figures_of_the_best_constant(task):
    head = HEADS[task]
    labels = np.float32([-1, 1, 0, 0] if task == "regression" else [0, 1, 1, head.num_outputs - 1])
    weights = np.array([1.0, 1, 3, 2])
    totals = LabelTotals(head)
    totals.add(labels, weights)
    outputs = np.full((4, head.num_outputs), head.initial_bias(totals.best_constant(), 4))
    evaluator = Evaluator(head)
    evaluator.update(outputs, labels, weights)
    figures = evaluator.result()
    for name in head.headline_metrics:
        assert figures[name] == pytest.approx(figures[f"constant_{name}"], rel=1e-5)
