"""How stages divide a card, on a model of one."""

import itertools

import pytest
import torch

from omni_runtime.engine.cache.memory import spare_bytes

# Each stage's share of 10,000 bytes, and its weights.
STAGES = {"thinker": (0.62, 4200), "talker": (0.08, 200), "token2wav": (0.22, 400)}
CACHES = {"thinker": 1600, "talker": 480, "token2wav": 1440}
CONTEXT = 150


class Card:
    def __init__(self, monkeypatch):
        self.used, self.waited = {}, 0.0
        monkeypatch.setattr("torch.cuda.mem_get_info", self._info)
        monkeypatch.setattr("omni_runtime.engine.cache.memory.time.sleep", self._sleep)

    def _info(self, device):
        return 10_000 - sum(self.used.values()), 10_000

    def _sleep(self, seconds):
        self.waited += seconds
        if self.waited >= 1:
            self.used.pop("dead", None)

    def start(self, name):
        share, weights = STAGES[name]
        self.used[name] = CONTEXT + weights
        cache = spare_bytes(torch.device("cuda"), share, weights)
        self.used[name] = CONTEXT + round(10_000 * share)  # At its peak.
        return cache


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


@pytest.mark.parametrize("order", list(itertools.permutations(STAGES)))
def test_neither_the_order_of_loading_nor_a_restart_changes_a_cache(card, order):
    assert {name: card.start(name) for name in order} == CACHES
    assert card.start(order[0]) == CACHES[order[0]]
    assert card.waited == 0


def test_a_restart_waits_for_the_dead_replicas_memory(card, caplog):
    for name in STAGES:
        card.start(name)
    card.used["dead"] = card.used.pop("talker")
    assert (card.start("talker"), card.waited, caplog.messages) == (CACHES["talker"], 1, [])


def test_beside_a_stranger_a_stage_takes_what_is_free_and_says_so(card, caplog):
    card.used["stranger"] = 4650
    assert card.start("thinker") == 800
    assert "so its cache is smaller" in caplog.text
