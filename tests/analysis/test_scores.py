import re
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    balanced_accuracy_score,
    confusion_matrix,
    f1_score,
    log_loss,
    precision_recall_fscore_support,
    r2_score,
    top_k_accuracy_score,
)

from keras_selectaugment.analysis.plots import plot_curves
from keras_selectaugment.analysis.report_page import Mistake, RunReport
from keras_selectaugment.analysis.scores import (
    RegressionScores,
    Scores,
    TagScores,
    compute_sign_test,
    compute_wilson_interval,
    fit_temperature,
)


def generate_logits(classes, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(5 * classes + 3) % classes
    logits = random.normal(size=(len(labels), classes)) + 2 * np.eye(classes)[labels]
    return logits, labels


def make_report(scores, names, text="", curves=None):
    mistakes = [
        Mistake(text, text, text, np.zeros((4, 4, channels), "uint8")) for channels in (1, 2, 5)
    ]
    return RunReport(text, [text, text], [text], scores, names, mistakes, curves, text)


@given(st.integers(6, 20), st.integers(0, 99))
def test_metrics_equal_those_of_scikit_learn(classes, seed):
    logits, labels = generate_logits(classes, seed)
    scores = Scores.concatenate(
        [Scores.from_logits(logits[:7], labels[:7]), Scores.from_logits(logits[7:], labels[7:])]
    )
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert scores.loss.mean() == pytest.approx(log_loss(labels, p))
    assert scores.in_top_5.mean() == top_k_accuracy_score(labels, p, k=5)
    assert scores.balanced_accuracy == pytest.approx(balanced_accuracy_score(labels, p.argmax(1)))
    expected_matrix = confusion_matrix(labels, p.argmax(1))
    np.testing.assert_array_equal(scores.compute_confusion_matrix(), expected_matrix)
    precision, recall, _, _ = precision_recall_fscore_support(
        labels, p.argmax(1), average=None, zero_division=np.nan
    )
    table = scores.tabulate([str(n) for n in range(classes)])["Each class"][1:]
    assert [row[2:] for row in table] == [
        [f"{a:.1%}".replace("nan%", "-"), f"{b:.1%}"]
        for a, b in zip(precision, recall, strict=True)
    ]
    wrong = sorted(np.flatnonzero(p.argmax(1) != labels), key=lambda index: -p[index].max())
    assert scores.get_worst_indices(5).tolist() == wrong[:5]


def test_the_interval_and_the_paired_test_have_their_textbook_values():
    assert compute_wilson_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    first = np.array([True] * 9 + [False] + [True] * 50)
    second = np.array([False] * 9 + [True] + [True] * 50)
    assert compute_sign_test(~first, ~second) == (9, 1, pytest.approx(22 / 1024))
    assert compute_sign_test(first, first) == (0, 0, 1)


@pytest.mark.parametrize("classes", [3, 20, 70])
def test_the_page_needs_no_other_file_and_keeps_names_as_text(classes):
    name, tags, texts = '"><script>alert(1)</script>&amp; 猫', [], []
    curves = plot_curves([{"loss": 1.0, "accuracy": 0.5, "augment_ratio": 0.1, "val_loss": 2.0}])
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(
        make_report(
            Scores.from_logits(*generate_logits(classes)), [name] * classes, name, curves
        ).to_html()
    )
    assert "script" not in dict(tags)
    assert texts.count(name) > classes
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 4 + (classes > 60)
    assert all(source.startswith("data:image/png;base64,") for source in sources)


def test_intervals_count_a_group_once_and_widen_for_a_rare_class():
    labels = (np.arange(200) < 10).astype(int)
    scores = Scores.from_logits(np.tile([1.0, 0.0], (200, 1)), labels)
    assert (scores.accuracy, scores.balanced_accuracy) == (0.95, pytest.approx(0.5))
    for groups, balanced, expected in (
        (np.arange(200), False, (0.95, 200)),
        (np.arange(200) // 10, False, (0.95, 20)),
        (np.arange(200), True, (0.5, 4 / (1 / 10 + 1 / 190))),
    ):
        interval = scores.compute_interval(groups, balanced)
        assert interval == pytest.approx(compute_wilson_interval(*expected))


@pytest.mark.parametrize("temperature", [0.3, 4.0])
def test_temperature_is_recovered(temperature):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(5000, 5))
    labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    assert fit_temperature(temperature * logits, labels) == pytest.approx(temperature, rel=0.05)


def test_report_of_6000_classes_needs_no_dense_matrix():
    labels, ones = np.arange(6000), np.ones(6000)
    scores = Scores(labels, np.where(labels % 7, labels, 0), ones, ones, ones > 0)
    report = make_report(scores, [f"class {index}" for index in labels], "", plot_curves([]))
    tracemalloc.start()
    page, (_, peak_bytes) = report.to_html(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "class 5999" in page and peak_bytes < 30e6


@given(st.integers(1, 4), st.integers(0, 99))
def test_regression_and_tag_metrics_equal_those_of_scikit_learn(width, seed):
    targets, noise = np.random.default_rng(seed).normal(size=(2, 40, width))
    metrics = RegressionScores(targets, targets + noise).metrics
    assert metrics["r2"] == pytest.approx(r2_score(targets, targets + noise))
    assert metrics["mean_absolute_error"] == pytest.approx(np.abs(noise).mean())
    tags, predicted = (targets > 0).astype(float), (targets + noise > 0).astype(float)
    f1 = TagScores(tags, predicted).metrics["f1"]
    assert f1 == pytest.approx(f1_score(tags.ravel(), predicted.ravel()))


@pytest.mark.parametrize("factor", [1, 2.25])
def test_bootstrap_interval_counts_a_group_once(factor):
    errors = np.random.default_rng(0).exponential(size=(50, 1))
    scores = RegressionScores(
        np.arange(500.0)[:, None], np.arange(500.0)[:, None] + errors.repeat(10, 0)
    )
    low, high = re.search(
        r"interval (\S+) to (\S+)\)", scores.describe(np.arange(500) // 10, "", factor)
    ).groups()
    assert float(high) - float(low) == pytest.approx(
        3.92 * errors.std() * (factor / 50) ** 0.5, rel=0.15
    )


def test_coverage_table_gives_the_accuracy_above_each_probability():
    scores = Scores.from_logits(*generate_logits(8))
    for threshold, covered, accuracy in scores.tabulate(list("abcdefgh"))[
        "Accuracy against coverage"
    ][1:]:
        mask = scores.confidence >= float(threshold[:-1]) / 100
        assert (covered, accuracy) == (
            f"{mask.mean():.1%}",
            f"{scores.is_correct[mask].mean():.1%}",
        )
