"""From scores to estimates of overfitting and harm, with their uncertainty. All in NumPy."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from keras_selectaugment.augment.tuned.sampling import CLASS_BUCKETS
from keras_selectaugment.selectors.adaptive.config import MAX_EXCLUDED_CLASSES, Config
from keras_selectaugment.selectors.adaptive.state import (
    UNMEASURED,
    AdaptiveState,
    ClassCounts,
    Harm,
    Measurements,
    Overfitting,
    ScoreSums,
)
from keras_selectaugment.tasks.base import ClassScores

Z_90 = NormalDist().inv_cdf(0.95)  # the radius of a 90% interval, in standard errors


class Estimate(NamedTuple):
    harm: float
    standard_error: float


def update_overfitting(
    state: Overfitting, training: ClassScores, held_out: ClassScores | None, config: Config
) -> Overfitting:
    """Add one probe's clean scores. Without `held_out`, the earlier held-out scores stand.

    Overfitting is the fraction of the held-out error that the training samples do not have.
    Held-out samples are weighted to the training data's mix of classes.
    """
    decay, counts = config.overfitting_decay, ClassCounts(*np.array(state.class_counts))
    counts.training[:] += _count_classes(training)
    training_sums = state.training_scores.accumulate(decay, _sum_scores(training))
    state = state._replace(class_counts=counts, training_scores=training_sums)
    if held_out is not None:
        counts.held_out[:] += _count_classes(held_out)
        to_training = _compute_class_weights(counts.held_out, counts.training, held_out)
        weighted, balanced = _sum_scores(held_out, to_training), _sum_balanced(state, held_out)
        state = state._replace(
            held_out_scores=state.held_out_scores.accumulate(decay, weighted),
            balanced_scores=state.balanced_scores.accumulate(decay, balanced),
        )
    if not (training_sums.weight > 0 and state.held_out_scores.weight > 0):
        return state
    training_errors, errors = (
        1 - np.array([sums.confidence, sums.correctness]) / sums.weight
        for sums in (training_sums, state.held_out_scores)
    )
    by_confidence, by_accuracy = 1 - training_errors / np.maximum(errors, config.min_error)
    overfitting = np.clip(max(by_confidence, config.accuracy_weight * by_accuracy), 0, 1)
    return state._replace(value=overfitting, held_out_error=errors[0])


def compute_overfitting_interval(
    state: AdaptiveState, config: Config
) -> tuple[float, float] | None:
    """Return a 90% interval of the overfitting, or None if `state` holds no scores.

    It assumes the largest variance that scores from 0 to 1 can have, so it errs on the wide side.
    """
    overfitting = state.overfitting
    both = np.array([overfitting.training_scores, overfitting.held_out_scores], "float64")
    sums, distinct_count = ScoreSums(*both.T), state.harm.measurements.count_samples()
    if not (distinct_count and np.all(sums.weight)):
        return None
    counts = np.minimum(sums.weight * (1 + config.overfitting_decay), distinct_count)
    errors = ((1 - sums.confidence / sums.weight) * counts + 1) / (counts + 2)  # never 0 or 1
    variances, ratio = errors * (1 - errors) / counts, errors[0] / errors[1]
    radius = Z_90 * np.sqrt(variances[0] + ratio**2 * variances[1]) / errors[1]
    lower, upper = np.clip([overfitting.value - radius, overfitting.value + radius], 0, 1)
    return float(lower), float(upper)


def _count_classes(scores: ClassScores) -> np.ndarray:
    return np.bincount(scores.classes.ravel() % CLASS_BUCKETS, scores.weight.ravel(), CLASS_BUCKETS)


def _compute_class_weights(counts: np.ndarray, mix: np.ndarray, scores: ClassScores) -> np.ndarray:
    """Return weights that turn the class `counts` into the proportions of `mix`."""
    expected = mix * counts.sum() / max(mix.sum(), 1)
    # A few samples say little of a class's frequency, so both counts are smoothed.
    return ((expected + 5) / (counts + 5))[scores.classes % CLASS_BUCKETS]


def _sum_scores(scores: ClassScores, weights: np.ndarray | float = 1.0) -> ScoreSums:
    values = 1, scores.value, scores.is_correct, scores.chance
    return ScoreSums(*(np.sum(scores.weight * weights * value) for value in values))


def compute_balancing_weights(state: Overfitting, held_out: ClassScores) -> np.ndarray:
    """Return the weights of `held_out` under which every class counts equally."""
    counts = state.class_counts.held_out
    return _compute_class_weights(counts, counts > 0, held_out)


def _sum_balanced(state: Overfitting, held_out: ClassScores) -> ScoreSums:
    return _sum_scores(held_out, compute_balancing_weights(state, held_out))


def compute_confidence_above_chance(
    state: Overfitting, held_out: ClassScores | None = None
) -> tuple[float, float]:
    """Return the confidence above chance, and the most that it could be.

    It is that of `held_out`, or by default of the recent probes. Every class counts equally, or
    predicting the most common class would be above chance.
    """
    sums = state.balanced_scores if held_out is None else _sum_balanced(state, held_out)
    means = ScoreSums(*np.divide(sums, max(sums.weight, 1e-9)))
    return max(means.confidence - means.chance, 0.0), 1 - means.chance


def add_measurements(
    measurements: Measurements,
    operations: np.ndarray,
    slots: np.ndarray,
    strengths: np.ndarray,
    clean: ClassScores,
    augmented: ClassScores,
    is_changed: np.ndarray,
    balance: np.ndarray,
    confidence_above_chance: float,
    generator: np.random.Generator,
) -> Measurements:
    """Store the change from `clean` to `augmented` of each of `slots` under its operation."""
    table = Measurements(*np.array(measurements))
    drop = (clean.value - augmented.value) * is_changed[:, None]
    exposure = (clean.value - clean.chance) * strengths[:, None]
    class_weights = clean.weight * (augmented.weight > 0)  # a crop may remove a class from a mask
    total_weight = class_weights.sum(axis=1)
    for index in np.flatnonzero((total_weight > 0) & np.isfinite(drop.sum(axis=1))):
        weights = class_weights[index] / total_weight[index] * balance[index]
        cell = operations[index], slots[index]
        column = np.argmax(np.sign(weights) * (1 + generator.random(len(weights))))
        values = Measurements(
            serial=table.serial[operations[index]].max() + 1,
            drop=weights @ drop[index],
            exposure=weights.sum() * confidence_above_chance * strengths[index],
            is_changed=is_changed[index],
            class_index=clean.classes[index, column],
            class_drop=drop[index, column],
            class_exposure=exposure[index, column],
        )
        for field, value in zip(table, values, strict=True):
            field[cell] = value
    return table


def estimate_harm(drop: np.ndarray, exposure: np.ndarray, weights: np.ndarray) -> Estimate:
    """Return the weighted ratio of `drop` to `exposure`, with the delta method's standard error."""
    total = weights @ exposure
    count = total**2 / max(np.sum((weights * exposure) ** 2), 1e-30)  # the effective sample size
    if total <= 0 or count < 5:
        return Estimate(0.0, UNMEASURED)
    harm = weights @ drop / total
    # Most drops are near 0 and a few are large, so a small sample tends to understate their
    # variance. One assumed residual of a typical exposure corrects that.
    assumed = weights @ exposure**2 / weights.sum() if drop.any() else 0.0
    variance = np.sum((weights * (drop - harm * exposure)) ** 2) + assumed
    return Estimate(harm, np.sqrt(variance * count / (count - 3)) / total)  # as for Student's t


def update_harm(
    state: AdaptiveState, is_flip: np.ndarray, class_heads: np.ndarray, config: Config
) -> AdaptiveState:
    """Estimate each measured operation's harm, and exclude the classes that it harms more."""
    harm, standard_error, worst_class, is_applicable = map(np.copy, state.harm[:-1])
    excluded, measurements = state.settings.excluded_classes.copy(), state.harm.measurements
    for index, is_filled in enumerate(measurements.serial > 0):
        table = Measurements(*(field[index, is_filled].astype("float64") for field in measurements))
        if not len(table.serial):
            continue
        weights = np.exp((table.serial - table.serial.max()) / config.harm_window)
        harmed, corrupted = _find_harmed_classes(table, is_flip[index], config)
        worst_class[index], excluded[index] = harmed[0] if len(harmed) else -1, -1
        if len(harmed) and _can_exclude(table, weights, harmed, class_heads):
            excluded[index, : len(harmed)] = harmed[:MAX_EXCLUDED_CLASSES]
            # A flip that corrupts a minority of the classes is judged on the others.
            is_corrupted = np.isin(table.class_index, corrupted)
            if 2 * table.class_exposure[is_corrupted].sum() < table.class_exposure.sum():
                weights = weights * ~is_corrupted
        harm[index], standard_error[index] = _estimate_worst_head(table, weights, class_heads)
        is_applicable[index] *= table.is_changed.any() or len(table.serial) < 8
    return state._replace(
        harm=Harm(harm, standard_error, worst_class, is_applicable, measurements),
        settings=state.settings._replace(excluded_classes=excluded),
    )


def _can_exclude(
    table: Measurements, weights: np.ndarray, classes: np.ndarray, class_heads: np.ndarray
) -> bool:
    """An operation reveals the label if only one class gets it, or if it favors those that do.

    No sample would get it if every class of one output were excluded.
    """
    other_heads = np.delete(class_heads, classes.astype(int) % len(class_heads))
    if class_heads.any() and set(other_heads) != set(class_heads):
        return False
    is_other = ~np.isin(table.class_index, classes)
    harm, standard_error = estimate_harm(table.drop, table.exposure, weights * is_other)
    return len(np.unique(table.class_index[is_other])) > 1 and harm > -3 * standard_error


def _estimate_worst_head(
    table: Measurements, weights: np.ndarray, class_heads: np.ndarray
) -> Estimate:
    """An operation must be safe for every output of the network that is above chance."""
    if not class_heads.any():
        return estimate_harm(table.drop, table.exposure, weights)
    heads = class_heads[table.class_index.astype(int) % len(class_heads)]
    by_head = (
        estimate_harm(table.class_drop, table.class_exposure, weights * (heads == head))
        for head in np.unique(class_heads)
    )
    return max(by_head, key=lambda estimate: (estimate.standard_error < UNMEASURED, estimate.harm))


def _find_harmed_classes(
    table: Measurements, is_flip: bool, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes to exclude, worst first, and those among them that a flip corrupts."""
    classes, inverse = np.unique(table.class_index, return_inverse=True)
    drop, exposure = (np.bincount(inverse, x) for x in (table.class_drop, table.class_exposure))
    harm = np.divide(drop, exposure, out=np.zeros_like(drop), where=exposure > 0)
    other_exposure = exposure.sum() - exposure
    others = np.divide(drop.sum() - drop, other_exposure, out=harm.copy(), where=other_exposure > 0)
    threshold = NormalDist().inv_cdf(1 - config.class_significance / len(classes))

    def exceeds(reference: np.ndarray) -> np.ndarray:
        """A self-normalized sum, which no single outlier can make significant."""
        residuals = table.class_drop - reference[inverse] * table.class_exposure
        norm = np.sqrt(np.bincount(inverse, residuals**2))
        return np.bincount(inverse, residuals) > threshold * norm

    others = np.maximum(others, 0)
    can_corrupt = is_flip & (len(classes) > 1)
    is_corrupted = can_corrupt & (harm > 2 * config.class_margin) & exceeds(np.zeros_like(harm))
    is_harmed = (harm > others + config.class_margin * np.maximum(others, 1)) & exceeds(others)
    order = np.argsort(-harm)
    return classes[order][(is_harmed | is_corrupted)[order]], classes[is_corrupted]


def compute_posterior_mean(
    state: Harm, prior_mean: np.ndarray | float, prior_variance: float
) -> np.ndarray:
    """Return each operation's posterior mean harm under a normal prior."""
    noise = state.standard_error.astype("float64") ** 2
    return state.value + noise / (noise + prior_variance) * (prior_mean - state.value)


def compute_pooled_harm(state: Harm, families: np.ndarray, config: Config) -> np.ndarray:
    """Return the harm to act on. Operations with the same value in `families` share evidence.

    It is the posterior mean in a normal hierarchical model.
    """
    noise, spread = state.standard_error.astype("float64") ** 2, config.operation_deviation**2
    precision = state.is_applicable / (noise + spread)
    is_related = families[:, None] == families
    family_variance = 1 / (is_related @ precision + config.family_deviation**-2)
    weighted_prior = config.prior_harm * config.family_deviation**-2
    family_mean = family_variance * (is_related @ (precision * state.value) + weighted_prior)
    return compute_posterior_mean(state, family_mean, spread)
