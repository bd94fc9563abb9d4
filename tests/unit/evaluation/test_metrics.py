"""The metrics, held against scikit-learn's."""

import json
import math

import numpy as np
import pytest
from sklearn import metrics as reference

from trainlane.evaluation import classes, metrics, predictions
from trainlane.workspace.records import DamagedRecord


def drawn(seed):
    """Uneven classes, of which some are never a label, never predicted, or neither."""
    chance = np.random.default_rng(seed)
    count, samples = int(chance.integers(2, 12)), int(chance.integers(2, 200))
    labels = chance.choice(count, samples, p=chance.dirichlet(np.full(count, 0.5)))
    said = np.where(chance.random(samples) < 0.6, labels, chance.integers(count - 1, size=samples))
    rows = [
        {"label": f"c{label}", "prediction": f"c{guess}", "loss": 1.0, "in_top5": True}
        for label, guess in zip(labels, said, strict=True)
    ]
    return rows, [f"c{number}" for number in range(count)], chance.integers(1, 4, samples).astype(float)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(20))
def test_metrics_of_classes_equal_scikit_learns(seed):
    rows, names, weights = drawn(seed)
    pair = [row["label"] for row in rows], [row["prediction"] for row in rows]
    found = metrics.of(rows)
    for given in (np.ones(len(rows)), weights):
        recalls = reference.recall_score(*pair, labels=sorted(set(pair[0])), average=None, sample_weight=given)
        assert found["accuracy"](given) == pytest.approx(reference.accuracy_score(*pair, sample_weight=given))
        assert found["macro_f1"](given) == pytest.approx(
            reference.f1_score(*pair, average="macro", sample_weight=given)
        )
        assert found["min_class_recall"](given) == pytest.approx(min(recalls))
    tables = classes.tables(rows, names)
    assert tables["confusion_matrix"] == reference.confusion_matrix(*pair, labels=names).tolist()
    expected = reference.precision_recall_fscore_support(*pair, labels=names, zero_division=np.nan)
    for field, values in zip(("precision", "recall", "f1", "samples"), expected, strict=True):
        np.testing.assert_allclose(np.array([row[field] for row in tables["per_class"]], float), values)


def test_perplexity_weighs_rows_by_their_tokens_and_a_missing_score_counts_for_nothing():
    rows = [{"loss": 1.0, "tokens": 3, "scores": {"exact_match": 1}}, {"loss": 5.0, "tokens": 1}]
    assert metrics.values(rows) == {"loss": 2, "perplexity": pytest.approx(math.e**2), "exact_match": 1}


def test_a_loss_that_is_not_finite_is_stored_as_json_and_spoils_only_what_it_is_part_of(tmp_path):
    rows = [{"id": "a", "loss": math.inf, "tokens": 1}, {"id": "b", "loss": 2.0, "tokens": 1}]
    predictions.write(path := tmp_path / "predictions.jsonl", rows)
    assert json.loads(path.read_text().splitlines()[0])["loss"] is None
    loss = metrics.of(predictions.read(path))["loss"]
    assert math.isnan(loss(np.ones(2))) and loss(np.array([0.0, 1.0])) == 2
    path.write_text(path.read_text()[:-9])
    with pytest.raises(DamagedRecord, match=r"predictions\.jsonl"):
        predictions.read(path)
