"""Rewards, losses and one whole update of the paper's policies, against values worked by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.selectors import protocol
from keras_selectaugment.selectors.paper import algorithm
from keras_selectaugment.selectors.paper.perceptron import compute_entropy, sample_actions
from keras_selectaugment.selectors.protocol import TrainingProgress
from keras_selectaugment.tasks.base import MixedTargets, SampleScores
from keras_selectaugment.tasks.classification import Classification

pytestmark = pytest.mark.core


def tensor(values, dtype="float32"):
    return ops.convert_to_tensor(np.array(values, dtype))


def test_the_papers_reward():
    # l(clean) = 2, l(augmented) = 5, l(selected) = (2 + 2 + 3) / 3.
    clean, augmented = (SampleScores(tensor(loss), 0, 0) for loss in ([1, 2, 3], [2, 5, 8]))
    observation = SimpleNamespace(valid_mask=1.0, clean=clean, augmented=augmented)
    choice = protocol.Choice(selected=tensor([1, 0, 0], "bool"))
    rewards = algorithm.compute_sample_rewards(observation, choice)
    assert float(ops.mean(rewards)) == pytest.approx((2 - 7 / 3) + (5 - 7 / 3))


def test_actor_and_critic_losses():
    log_p = ops.log(tensor([0.5, 0.25, 0.25]))
    actor = algorithm.compute_actor_loss(log_p, tensor([1, 0, 1], "bool"), tensor(-2.0))
    assert float(actor) == pytest.approx(-2 * math.log(8))
    assert float(algorithm.compute_critic_loss(tensor(0.5), tensor([2.0]))) == pytest.approx(2.25)
    assert float(compute_entropy(log_p)) == pytest.approx(1.5 * math.log(2))


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_the_verdict_on_logits_and_on_probabilities(as_probabilities):
    p = np.array([[0.5, 0.2, 0.3], [0.1, 0.2, 0.7]])
    task = Classification(output_count=3, is_sparse=True, is_independent=False, from_logits=False)
    targets = MixedTargets(tensor([0, 1]), tensor([[0], [1]], "int32"), tensor([[1], [1]]))
    scores = task.compute_sample_scores(targets, tensor(p if as_probabilities else np.log(p) + 3))
    np.testing.assert_allclose(scores, [-np.log([0.5, 0.2]), [0.5, 0.2], [0.2, -0.5]], atol=1e-6)


@pytest.mark.smoke
def test_one_update_of_the_parent_and_the_child():
    """With all weights 0, the policies are uniform and V = 0, so A = r."""
    components = [algorithm.Parent(2, 1e-5), algorithm.Child(1e-3)]
    state = {}
    for component in components:
        state |= {
            k: tensor(0 * v) for k, v in component.build_state(np.random.default_rng(0)).items()
        }
    zeros = tensor([0, 0])
    clean, augmented = (SampleScores(tensor(loss), zeros, zeros) for loss in ([1, 1], [2, 6]))
    classes, features = tensor([[0], [1]], "int32"), tensor(np.eye(2, 64))
    progress = TrainingProgress.from_vector(tensor([0, 4, 1, 2, 4, 0, 0]))  # halfway
    observation = protocol.Observation(
        state, None, progress, classes, zeros + 1, features, clean, augmented
    )
    choice = protocol.Choice(tensor([1, 2], "int32"), tensor([1, 0], "bool"))
    after = {
        k: ops.convert_to_numpy(v)
        for k, v in protocol.compute_updates(components, observation, choice).items()
    }

    reward = (1 - 1.5) + (4 - 1.5)
    assert after["log/reward"] == pytest.approx(reward)
    # Adam's first moment is a tenth of the gradient. The last entries are the output's biases.
    np.testing.assert_allclose(
        10 * after["parent_actor/moments"][0, -3:], -reward * (np.eye(3)[1] - 1 / 3), rtol=1e-5
    )
    assert 10 * after["child_critic/moments"][0, -1] == pytest.approx(-2 * reward)
    # Its first step is the learning rate, which the cosine has halved for the child.
    np.testing.assert_allclose(after["parent_actor/weights"][-3:], [-1e-5, 1e-5, -1e-5], rtol=1e-3)
    assert after["child_critic/weights"][-1] == pytest.approx(0.5e-3, rel=1e-3)
    np.testing.assert_allclose(after["parent/mean_loss"], [1.5, 1])


@given(
    st.lists(st.sampled_from([0.0, 1.0, -2.5, math.inf, math.nan]), min_size=6, max_size=6),
    st.integers(0, 6),
)
def test_top_takes_exactly_the_highest_whatever_the_ties(scores, count):
    chosen = ops.convert_to_numpy(protocol.build_top_mask(tensor(scores), (count, 6)))
    scores = np.nan_to_num(scores)
    assert chosen.sum() == count
    assert scores[chosen].min(initial=np.inf) >= scores[~chosen].max(initial=-np.inf)


def test_sampling_follows_the_softmax():
    draws = sample_actions(ops.log(tensor([[0.7, 0.2, 0.1]] * 20_000)), tensor([1, 2], "int32"))
    np.testing.assert_allclose(np.bincount(draws) / 20_000, [0.7, 0.2, 0.1], atol=0.01)


@pytest.mark.smoke
def test_random_numbers_are_the_same_on_every_backend_and_release():
    draws = ops.convert_to_numpy(rng.uniform(rng.fold(tensor([0, 0], "int32"), 0), (5000, 4)))
    np.testing.assert_allclose(draws[0], [0.57760674, 0.11941344, 0.3639868, 0.35070735])
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(4), atol=0.05)
    assert draws.std() == pytest.approx(12**-0.5, abs=0.005)
