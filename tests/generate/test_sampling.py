"""Sampling, on a model whose scores are known."""

import numpy as np
import pytest
import tiny_decoders as tiny

import kilnrt

WORDS = 2500
# Spread over all three parts that a row of scores is searched in. The other tokens share about 5%.
LIKELY = {2499: 3.0, 7: 2.5, 1250: 2.0, 1023: 1.5, 1024: 1.0, 0: 0.0}
SCORES = np.array([LIKELY.get(token, -7.0) for token in range(WORDS)])


@pytest.fixture(scope="module")
def generators():
    return {}


@pytest.fixture
def generator(generators, device):
    net = tiny.Net()
    ones = net.Unsqueeze(net.Cast(net.GreaterOrEqual("input_ids", 0), to=1), [2])
    net.Mul(ones, SCORES.astype(np.float32), out="logits")
    net.Concat("past_tokens", "input_ids", axis=1, out="present_tokens")
    model = net.model({"input_ids": tiny.TOKENS, "past_tokens": (np.int64, ("batch", "past"))})
    return generators.setdefault(device, kilnrt.Generator(model, device, "fp16", max_length=64))


def expected_shares(temperature, top_k=WORDS, top_p=1):
    order = np.argsort(-SCORES, kind="stable")[:top_k]
    shares = np.exp(SCORES[order] / temperature)
    shares[np.cumsum(shares) - shares >= top_p * shares.sum() * (1 + 1e-12)] = 0
    return np.bincount(order, shares / shares.sum(), WORDS)


def grouped(values):
    """The likely tokens, and then all others together."""
    return np.append(values[list(LIKELY)], np.delete(values, list(LIKELY)).sum())


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 2},
        {"temperature": 1, "top_k": 3},
        {"temperature": 1, "top_p": 0.8},
        {"temperature": 2, "top_k": 5, "top_p": 0.7},
    ],
    ids=str,
)
def test_the_distribution(generator, settings):
    tokens = np.ravel(generator.generate([[1]] * 40, max_tokens=50, seed=1, **settings))
    counts, expected = grouped(np.bincount(tokens, minlength=WORDS)), grouped(expected_shares(**settings)) * len(tokens)
    possible = expected > 0
    assert not counts[~possible].any()
    # With at most 6 degrees of freedom, chi-squared passes 28 once in 10,000.
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 28


def test_draws_are_independent_between_steps_and_between_sequences(generator):
    is_best = np.array(generator.generate([[1]] * 40, max_tokens=50, temperature=1, seed=2)) == 2499
    for rows in (is_best, is_best.T):
        assert abs(np.corrcoef(rows[1:].ravel(), rows[:-1].ravel())[0, 1]) < 4 / np.sqrt(is_best.size)


def test_a_seed_repeats_the_samples(generator):
    def draw(**seed):
        return generator.generate([[1]] * 2, max_tokens=30, temperature=1, **seed)

    assert draw(seed=5) == draw(seed=5) != draw(seed=6)
    assert draw() != draw()


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1e-20}, {"temperature": 9, "top_k": 1}, {"temperature": 1, "top_p": 1e-9}]
)
def test_what_leaves_only_the_best_token(generator, settings):
    assert generator.generate([[1]], max_tokens=9, **settings) == [[2499] * 9]


def test_the_first_of_equal_scores_wins(device):
    table = np.zeros((2100, 2100))
    table[0, [2050, 1500]] = table[1500, [3, 2]] = 1
    table[2] = -np.inf
    assert kilnrt.Generator(tiny.scores_of_each_token(table), device, max_length=9).generate([[0]], 3) == [[1500, 2, 0]]
