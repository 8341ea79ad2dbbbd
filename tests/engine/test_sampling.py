import numpy as np
import pytest
import torch
import transformers

from offload.engine.sampling import Sampling, choose_sampling, model_defaults

LOGITS = np.random.default_rng(0).standard_normal(30).astype(np.float32) * 2
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 4},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 0.7, "min_p": 0.1},
        {"temperature": 3.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "top_k": 500},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution_of_transformers(settings):
    scores = torch.tensor(LOGITS)[None]
    for name, value in settings.items():
        scores = WARPERS[name](value)(None, scores)
    expected, draws, sampler = scores.softmax(-1)[0].numpy(), 4000, Sampling(**settings, seed=1)
    counts = np.bincount([sampler(LOGITS, position) for position in range(draws)], minlength=len(LOGITS))
    assert not counts[expected == 0].any() and counts[expected > 0.01].all()
    assert (np.abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 1).all()


def test_a_draw_depends_on_seed_and_position_alone():
    def draws(sampler, positions):
        return {position: sampler(LOGITS, position) for position in positions}

    assert draws(Sampling(2.0, seed=-5), range(50)) == draws(Sampling(2.0, seed=-5), reversed(range(50)))
    assert draws(Sampling(2.0, seed=5), range(50)) != draws(Sampling(2.0, seed=6), range(50))
    assert draws(Sampling(2.0), range(50)) != draws(Sampling(2.0), range(50))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-320, 1e-9])
def test_a_vanishing_temperature_is_greedy(temperature):
    assert Sampling(temperature)(LOGITS, 0) == LOGITS.argmax()


@pytest.mark.parametrize(
    ("generation_config", "metadata", "options", "expected"),
    [
        ({}, {}, {}, {}),
        ({"temperature": 0.6}, {}, {}, {}),
        ({}, {}, {"top_p": 0.5}, {"temperature": 1.0, "top_p": 0.5}),
        ({"do_sample": True, "temperature": None}, {}, {}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, {"top_k": 0}, {"temperature": 0.6}),
        ({"do_sample": True, "top_p": 0.9}, {}, {"temperature": 0}, {"top_p": 0.9}),
        ({}, {"general.sampling.temp": 0.5, "general.sampling.top_k": "x"}, {}, {"temperature": 0.5}),
    ],
)
def test_defaults_are_the_models_own(generation_config, metadata, options, expected):
    chosen = choose_sampling(model_defaults(generation_config, metadata), {**options, "seed": 3})
    assert chosen == Sampling(**expected, seed=3)
