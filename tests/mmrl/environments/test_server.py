"""Episodes through a stand-in for ``vllm serve``, which runs no model and says nothing of vLLM itself."""

from threading import Event

from mmrl import GRPO
from mmrl.environments import Environment
from mmrl.samplers import VLLMServerSampler
from tests.helpers import fit, sample
from tests.mmrl.samplers.vllm.stand_in_server import as_if_installed, serve
from tests.mmrl.teachers.models import build, data


class Talk(Environment):
    def step(self, text):
        return "Go on."


def test_an_episode_goes_on_while_the_server_still_works_on_another(tiny):
    third_turn, asked = Event(), []

    def generate(ids, settings, version):
        asked.append(ids)
        if ids.count(200) == 2:
            third_turn.set()
        assert len(ids) < 60 or 200 in ids or third_turn.wait(30)  # the long prompt's first turn
        return [([200, settings.get("stop_token_ids", [0])[0]], -1)] * settings["n"]

    with as_if_installed(), serve(tiny("llama"), generate) as url:
        options = {"environment_factory": Talk, "max_turns": 3, "max_new_tokens": 9}
        module = build(tiny("llama"), GRPO, sampler=VLLMServerSampler(url), **options)
        rollouts = fit(module, data=data([sample("Long. " * 12), sample("Hi")])).rollouts[0]
    assert (rollouts.turn.tolist(), len(asked)) == ([[0, 0, 1, 1, 2, 2]] * 4, 1 + 2 + 8)
    assert [each.end for each in rollouts.episodes] == ["turns"] * 4
