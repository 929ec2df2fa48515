"""The sampler, against the distributions that its options define."""

import numpy as np
import pytest

from edge.runtime.generation.sampling import Sampler, SamplingParams

PROBABILITIES = np.array([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_p": 0.6}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.4}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "logit_bias": {0: np.log(5), 1: -100}}, [0.5, 0, 0.15, 0.25]),
        ({"temperature": 1, "presence_penalty": np.log(5)}, [0.1, 0.1, 0.15, 0.25]),
        ({"temperature": 1, "frequency_penalty": np.log(2)}, [0.1, 0.125, 0.15, 0.25]),
        ({"temperature": 1, "repetition_penalty": 3}, [0.1, 0.125, 0.15, 0.25]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    sampler = Sampler(SamplingParams(seed=-1, **options))
    picked = [sampler.pick(np.log(PROBABILITIES), earlier=[1, 1]) for _ in range(1500)]
    expected = np.array(weights) / np.sum(weights)
    shares = np.bincount(picked, minlength=4) / len(picked)
    assert shares == pytest.approx(expected, abs=0.04) and not shares[expected == 0].any()
