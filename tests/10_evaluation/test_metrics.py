"""Metrics on what people really pass them."""

import numpy as np
import pytest

from entrenar import InputError, nn
from entrenar.data import ArrayDataset
from entrenar.evaluation import accuracy, auc, evaluate, f1, mae, r2, rmse

LABELS, LOGITS = np.array([1, 1, 0]), np.array([[0, 1.0], [0, 2], [0, 1.5]])


@pytest.mark.parametrize("labels", [LABELS, LABELS.tolist(), LABELS[:, None], LABELS * 1.0, LABELS > 0])
def test_labels_in_any_usual_form(labels):
    assert [score(labels, LOGITS.tolist()) for score in (accuracy, f1, auc)] == [2 / 3, 0.8, 0.5]
    assert accuracy(labels, [1, 0, 0]) == accuracy(labels, [1.0, 0.0, 0.0]) == 2 / 3


@pytest.mark.parametrize(
    "labels, outputs",
    [
        (LABELS, LOGITS[:, 1:]),  # one logit for two classes
        (LABELS, LOGITS[:, 1] / 4),  # probabilities
        (LABELS, LOGITS[:1]),
        (LABELS + 1, LOGITS),
        (LABELS - 100, LOGITS),
        (np.eye(3)[:, :2], LOGITS),
        ([], []),
    ],
)
@pytest.mark.parametrize("score", [accuracy, f1, auc])
def test_what_cannot_be_scored_is_refused(score, labels, outputs):
    with pytest.raises(InputError):
        score(labels, outputs)


def test_several_numbers_are_scored_each_alone_and_averaged():
    labels, outputs = [[0, 0], [2, 200]], [[1, 0], [1, 200]]
    assert [score(labels, outputs) for score in (mae, rmse, r2)] == [0.5, 0.5, 0.5]
    with pytest.raises(InputError, match="4 labels and 2 outputs"):
        mae(labels, [1, 2])


def test_one_metric_may_be_named_alone():
    scores = evaluate(nn.Sequential(), ArrayDataset(LOGITS, LABELS), "accuracy", loss=nn.CrossEntropyLoss())
    assert scores["accuracy"] == 2 / 3
