"""A server that unloads an idle model gives the card back, and so does an engine that is replaced."""

import torch

from offload import LLM
from offload.backends.cuda import device
from offload.config import EngineConfig
from offload.entrypoints.cli.serve import offer
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.entrypoints.server.service import Service
from offload.loader.calibration import Calibration
from offload.ops.device import Tier
from offload.sizes import MIB
from tests import tiny
from tests.entrypoints.server.processes import wait_until
from tests.rig import HARDWARE


def test_vram_and_pinned_memory_come_back_each_time(llama_folder, card, monkeypatch):
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    cleared = []
    if card:
        monkeypatch.setattr(device.torch._C, "_cuda_clearCublasWorkspaces", lambda: cleared.append(True))
    reserved_before = torch.cuda.memory_reserved()
    config = EngineConfig.from_keywords(dtype="float32", percent=[50, 50, 100, 0, 100, 0], context=128)
    (offered,) = offer({"a": str(llama_folder)}, config, ReplyDefaults())
    service = Service([offered], idle_unload_s=0)
    models = service.models
    models.start()

    def reply(runtime):
        with runtime.step_lock:  # The simulator is for one thread at a time.
            (sequence,) = runtime.new_sequences(tiny.random_ids(20), {"max_tokens": 2, "temperature": 0})
            *_, finished = runtime.events(sequence)
        return finished.reply.token_ids, runtime.engine.status.tiers[Tier.GPU].weight_nbytes

    def is_unloaded():
        with models.snapshot() as now:
            return now.state == "unloaded"

    replies = []
    try:
        for num_loads in 1, 2:
            turn = models.take_turn(offered)
            assert turn.decided.result(300) is None
            replies.append(reply(turn.model.runtime))
            assert not card or (card.pinned and card.reserved_nbytes)
            models.end_turn(turn)
            wait_until(is_unloaded)
            if card:
                assert not card.pinned and card.reserved_nbytes == 0 and len(cleared) == num_loads
            else:
                assert torch.cuda.memory_reserved() - reserved_before < 64 * MIB
    finally:
        service.close()
    assert replies[0] == replies[1] and replies[0][1] > 0


def test_an_engine_that_makes_room_for_grammars_takes_the_place_of_the_first(llama_folder, card, monkeypatch):
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    keywords = {"dtype": "float32", "percent": [50, 50, 100, 0, 100, 0], "context": 128, "ram": "8G"}
    with LLM(llama_folder, **keywords) as llm:

        def reply_and_vram():
            reply = llm.generate(tiny.random_ids(20), max_tokens=2, temperature=0)
            return reply.token_ids, torch.cuda.memory_reserved() // (64 * MIB), card and len(card.pinned)

        before = reply_and_vram()
        llm._runtime._make_room()
        assert reply_and_vram() == before
    assert not card or (not card.pinned and card.reserved_nbytes == 0)
