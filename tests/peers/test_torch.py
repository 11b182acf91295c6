import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import entrenar as en
from entrenar import evaluation, kernels
from operations import CASES, EDGES, edge
from trials import OPTIMIZERS, RECORD, STEERING, TRIALS, digest, operation, trajectory


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, seed):
    for ours, theirs in zip(*(operation(library, name, seed) for library in (en, torch))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_in_float32(name):
    for ours, theirs in zip(edge(en, name), edge(torch, name)):
        np.testing.assert_allclose(ours, theirs, rtol=3e-6, atol=1e-6, strict=True, equal_nan=False)


def test_bfloat16_rounds_as_torch_does():
    values = np.random.default_rng(0).integers(2**32, size=10**6, dtype=np.uint32)
    values[::2] &= 0xFFFF8000  # ties
    expected = torch.tensor(values.view(np.float32)).bfloat16().float()
    np.testing.assert_array_equal(kernels.encode(values.view(np.float32), "bfloat16").decoded(), expected)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 5e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_step_for_step(name, dtype, tolerance):
    ours, theirs = (trajectory(library, *OPTIMIZERS[name], dtype) for library in (en, torch))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", STEERING)
def test_schedules_and_clipping(name):
    ours, theirs = (trajectory(library, "AdamW", {}, np.float64, **STEERING[name]) for library in (en, torch))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


def test_the_recorded_answers_are_pytorchs():
    for name, recorded in json.loads(RECORD.read_text()).items():
        assert digest(TRIALS[name](torch)) == pytest.approx(recorded, rel=1e-8, abs=1e-9), name


@pytest.mark.parametrize("classes", [2, 5])
def test_classification_metrics_are_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(classes, size=300)
    logits = (rng.normal(size=(300, classes)) + np.eye(classes)[labels]).round(0 if classes == 2 else 6)
    logits[:, 4:] -= 9  # a class that is never chosen
    chosen, p = logits.argmax(1), torch.tensor(logits - logits.max(1, keepdims=True)).softmax(1).numpy()
    options = {"average": "binary" if classes == 2 else "macro", "zero_division": 0}
    for name in "precision", "recall", "f1":
        expected = getattr(sk, f"{name}_score")(labels, chosen, **options)
        assert getattr(evaluation, name)(labels, logits) == pytest.approx(expected)
    assert evaluation.accuracy(labels, logits) == pytest.approx(sk.accuracy_score(labels, chosen))
    area = sk.roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert evaluation.auc(labels, logits) == pytest.approx(area)


@pytest.mark.parametrize("spread", [3.0, 0.0])
@pytest.mark.parametrize("shape", [(100,), (100, 3)])
def test_regression_metrics_are_scikit_learns(spread, shape):
    rng = np.random.default_rng(0)
    labels = rng.normal(10, spread, shape)
    outputs = labels + rng.normal(size=shape)
    assert evaluation.mae(labels, outputs) == pytest.approx(sk.mean_absolute_error(labels, outputs))
    assert evaluation.rmse(labels, outputs) == pytest.approx(sk.root_mean_squared_error(labels, outputs))
    assert evaluation.r2(labels, outputs) == pytest.approx(sk.r2_score(labels, outputs))
