from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from herder.sim.engine import EngineModel
from herder.sim.load import presets
from herder.sim.load.endpoint import Endpoint
from herder.sim.load.live import drive
from herder.sim.load.text import spell
from herder.sim.tokenizer import load_tokenizer
from herder.sim.worker import SimWorker

TWO_TURNS = replace(presets.SYNTHETIC, concurrency=1, prompt_tokens=500, output_tokens=4, turns=2)


def texts():
    (session,) = TWO_TURNS.build(seed=0, workers=1).sessions()
    turns = iter(session.turns)
    return spell(next(turns).prompt), spell(next(turns).prompt)


def test_the_simulator_counts_a_token_for_each_word_and_turns_extend_each_other():
    first, second = map(load_tokenizer().encode, texts())
    assert (len(first), len(second)) == (500, 536)
    assert second[:500] == first


@pytest.mark.slow
def test_a_real_tokenizer_counts_nearly_the_same(smollm):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert len(tokenizer.encode(texts()[0]).ids) == pytest.approx(500, abs=2)


@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_a_simulated_worker_s_own_counts_are_what_the_client_reports(api):
    recipe = replace(TWO_TURNS, rate=100, duration=0.1, warmup=0, shared_prefix=0.5, turns=1)
    async with SimWorker("http", engine=EngineModel(), api_key="key") as worker:
        summary = await drive(recipe.build(seed=0, workers=1), Endpoint(worker.url, api, api_key="key"))
        totals = worker.engine.totals
    assert (summary.requests, summary.failed, totals.output_tokens) == (
        totals.requests,
        0,
        4 * totals.requests,
    )
    assert summary.hit_rate == totals.cached_tokens / totals.prompt_tokens > 0.3
