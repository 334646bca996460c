"""Short runs that must come out alike on any number of ranks. Under torchrun, this runs those that are named.

torchrun ... -m tests.mmrl.scaling.scenarios MODELS OUT NAME...
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback
from mmrl.callbacks import STARE
from mmrl.datamodules import VideoDataModule
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import AdamW

from mmrl import (
    DAPO,
    DPO,
    FSDP,
    GRPO,
    PAPO,
    PEPO,
    PGPO,
    PPO,
    SAO,
    SFT,
    TGDPO,
    TGRPO,
    VPPO,
    Distill,
    LoRA,
    MMRLError,
    Speedups,
    Teacher,
    VideoKTR,
)
from mmrl.credit import (
    AnchorCredit,
    DelTACredit,
    FlowTracerCredit,
    MonteCarloCredit,
    PGPOCredit,
    THRCredit,
    TokenCredit,
    VERLCredit,
)
from mmrl.objectives import GSPO, TROLL, RouterLoss, SENTLoss
from mmrl.policy.routers import find_routers, reading
from mmrl.records.sample import Response
from mmrl.samplers import NativeSampler
from mmrl.scaling.sharding import local
from mmrl.signals import Signal
from mmrl.sources import LATR, MENTOR, NoisyRollout, Replay, SampleAhead, SolutionHints
from mmrl.teachers import RoutedTeacher
from mmrl.utils.errors import brief
from tests.helpers import Checksum, Recorder, clip, make_module, make_trainer, picture, sample
from tests.mmrl.environments.players import Slides
from tests.mmrl.samplers.vllm.stand_in import on_a_shared_engine
from tests.mmrl.samplers.vllm.stand_in_server import Served

GLOBAL_BATCH = 4
TIMEOUT_MINUTES = 17
# Adam's usual eps would blow the rounding of a gradient near 0 up to a whole step.
STEADY = {"optimizer": partial(AdamW, eps=1e-3, fused=True), "learning_rate": 3e-3}


class TiesOnText(Checksum):
    def score(self, completion):
        return super().score(completion) if completion.sample.images or completion.sample.videos else 1


class FailsOnVideo(Checksum):
    def score(self, completion):
        return 1 / (not completion.sample.videos)


class Uneven(Signal):
    """Runs the model once more for each video, so not equally often on each rank, and sums over ranks in between."""

    name = "uneven"
    needs = ("ref_logp",)  # which is then taken by the rank that drew the completions

    def __init__(self, fails=False):
        self.fails = fails

    def __call__(self, rollouts, models):
        found = rollouts.signals["ref_logp"].clone()
        clips = [rows for index, rows in rollouts.groups().items() if rollouts.prompts[index].sample.videos]
        for rows in clips:
            middle = models.policy.model.get_decoder().layers[1].mlp
            with middle.register_forward_hook(lambda _, __, output: output * (1 / (not self.fails))):
                found[rows] = models.policy.measure(rollouts.select(rows)).logp
        mean = models.ranks.sum(found.sum()) / models.ranks.sum(rollouts.lengths.sum())
        return (found + mean * models.policy.measure(rollouts).logp) * rollouts.completion_mask


class UnevenCredit(TokenCredit):
    def __init__(self, fails=False):
        self.needs = (Uneven(fails),)

    def __call__(self, rollouts):
        return rollouts.token_advantage * (1 + rollouts.signals["uneven"] / 10)


class GatheredLayers(Callback):
    """The most blocks that were whole at once: while sampling, validating, and in other passes without gradient."""

    def on_train_start(self, trainer, module):
        self.most = {"sampling": 0, "validating": 0, "measuring": 0}
        models = [module.policy, *module._references]
        layers = [layer for model in models for layer in model.model.get_decoder().layers]
        self.phase, sample = "measuring", module._collector.sampling

        @contextmanager
        def sampling(attempt):
            self.phase = "sampling"
            with sample(attempt) as draw:
                yield draw
            self.phase = "measuring"

        def count(*_):
            if not torch.is_grad_enabled():
                phase = self.phase if trainer.training else "validating"
                whole = sum(not isinstance(next(layer.parameters()), DTensor) for layer in layers)
                self.most[phase] = max(self.most[phase], whole)

        module._collector.sampling = sampling
        for layer in layers:
            layer.mlp.register_forward_hook(count)


class ChosenExperts(Callback):
    """For each update, the pairs of router and expert that got a token on this rank."""

    def on_train_start(self, trainer, module):
        def note(number, _, chosen):
            if torch.is_grad_enabled():
                self.chosen.setdefault(trainer.global_step, []).extend((number, e) for e in chosen.unique().tolist())

        self.chosen, self.hooks = {}, ExitStack()
        self.hooks.enter_context(reading(find_routers(module.policy.model), note))

    def on_train_end(self, trainer, module):
        self.hooks.close()


class UnusedModule(Callback):
    """Leaves a module out of some passes, as happens to an expert that is a module of its own."""

    def on_train_start(self, trainer, module):
        def skip(_, __, output):
            return output.detach() if output.shape[1] > 45 else output

        module.policy.model.get_decoder().layers[1].self_attn.q_proj.register_forward_hook(skip)


def records(broken=()):
    """In each batch of four, the first half is text alone. So the first rank has no media, and the last has."""
    found = []
    for batch in range(3):
        found += [sample(f"Text {batch}."), sample(f"A rather longer piece of text, {batch}.")]
        found += [sample(f"Clip {batch}?", videos=[clip(batch, 3 + batch)]), sample(f"{batch}?", [picture(batch)])]
    for index in broken:
        found[index] = sample(f"Broken {index}.", [b"no image"])
    return [
        replace(
            each,
            responses=[Response("Yes, " * (n % 3) + f"{n}.", 1), Response("No" * (1 + n % 2), 0)],
            columns={"teacher_id": "other" if each.videos else "own"},
        )
        for n, each in enumerate(found)
    ]


def hinted_trees():
    parts = SolutionHints(NoisyRollout(), share=0.3, least=0.5, most=0.9)
    return LATR(parts, {0: 0.25}, max_tokens=2)


def rising_stare():
    """Entropy stays below the target, so the weight rises on every step. Only its state tells how far it has got."""
    return [STARE(target_share=1.05, fraction=0.3, step=0.1)]


AVERAGED = {"cls": Distill, "teacher": lambda _: Teacher(ema_decay=0.5, hint="Go.")}
EPISODES = {"environment_factory": Slides(clips=True), "max_turns": 3, "max_new_tokens": 10, "group_size": 2}
CRITIC = {"critic_warmup_steps": 1, "critic_learning_rate": 1e-4, "micro_batch_tokens": 150}
# On text alone, which the first rank lacks in the second batch.
AHEAD = {"served": True, "broken": (4, 5), "data": {"on_bad_record": "skip"}, "source": lambda _: SampleAhead()}
METHODS = {cls.__name__: {"cls": cls} for cls in (GRPO, PEPO, VideoKTR, VPPO, PGPO)}
VARIANTS = {
    # All of the first rank's groups tie, so it needs another's pixels: for the old policy and the encoder.
    "trained encoder": {
        "kind": "qwen3_vl",
        "options": {
            "freeze_vision": False,
            "freeze_embeddings": True,
            "gradient_checkpointing": True,
            "rewards": [TiesOnText()],
            "micro_batch_tokens": 1,
            "minibatches": 2,
        },
    },
    "ddp": {"cls": PEPO, "strategy": "ddp", "options": {"freeze_vision": False, "micro_batch_tokens": 90}},
    "lora": {"cls": VideoKTR, "kind": "smolvlm", "options": {"lora": LoRA(4), "freeze_vision": False}},
    "several updates": {"cls": PAPO, "options": {"through_blackened": True, "minibatches": 2, "passes": 2}},
    "dynamic sampling": {"cls": DAPO, "options": {"rewards": [TiesOnText()]}},
    # Only ranks with a video sample again, and the last batch of validation leaves the second rank without a prompt.
    "second round": {
        "cls": TGRPO,
        "callbacks": lambda: [GatheredLayers()],
        "options": {"length_bonus": 0, "sampler": NativeSampler(gather_weights=False)},
    },
    "plain path": {"kind": "qwen2_vl", "options": {"kl_coef": 0.1, "share_prefix": False}},
    # Rows of unequal width make more micro-batches on one rank than on the other.
    "padded path": {
        "cls": VideoKTR,
        "kind": "qwen3_5_moe",
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "options": {
            "freeze_vision": False,
            "micro_batch_tokens": 250,
            "group_size": 2,
            "loss_terms": [RouterLoss(0.1)],
            "sampler": NativeSampler(gather_weights=False),
        },
    },
    # DelTA pools over ranks, of which the first starts with no record.
    "hidden states and attention": {
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "options": {
            "credit": [DelTACredit(), THRCredit(), VERLCredit(), AnchorCredit(), FlowTracerCredit(answer_pattern=".$")],
            "micro_batch_tokens": 90,
        },
    },
    # TROLL runs the model twice with gradient, and SENT chooses its tokens over all ranks.
    "trust region": {
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "options": {"objective": TROLL(0.005), "loss_terms": [SENTLoss()], "passes": 2, "micro_batch_tokens": 90},
    },
    "uneven passes": {
        "callbacks": lambda: [GatheredLayers()],
        "options": {"credit": UnevenCredit(), "kl_coef": 0.1, "minibatches": 2, "micro_batch_tokens": 90},
    },
    # The first ranks start with no prompt, and one rank alone asks again for its videos.
    "shared engine": {
        "cls": TGRPO,
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        **on_a_shared_engine(length_bonus=0, lora=LoRA(3), freeze_vision=False),
    },
    "one rank skips all": {"broken": (0, 1, 6), "data": {"on_bad_record": "skip"}},
    # One micro-batch for each rank, so the router loss takes the load from the pass with gradient.
    "experts": {
        "kind": "many_experts",
        "callbacks": lambda: [ChosenExperts()],
        "options": {"loss_terms": [RouterLoss(0.1)], "micro_batch_tokens": 4096, "kl_coef": 0.1},
    },
    # The first rank starts with no record, so it replays the routing of the second.
    "experts, replayed, with lora": {
        "kind": "many_experts",
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "options": {
            "loss_terms": [RouterLoss(0.1)],
            "sampler": NativeSampler(replay_routing=True),
            "lora": LoRA(3, targets=["q_proj", "experts"]),
            "gradient_checkpointing": True,
            "micro_batch_tokens": 90,
            "minibatches": 2,  # by the second, the routers would choose otherwise
        },
    },
    "unused module": {"callbacks": lambda: [UnusedModule()], "options": {"share_prefix": False, "group_size": 2}},
    # The first rank starts with no record, and the last batch of validation leaves the second without one.
    "sft": {"cls": SFT, "broken": (0, 1), "data": {"on_bad_record": "skip"}, "options": {"micro_batch_tokens": 90}},
    # The first rank starts with no record, so it gets the teacher's states from the second, and lacks a domain later.
    "teachers": {
        "cls": Distill,
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "teacher": lambda model_of: RoutedTeacher({"other": model_of("teacher"), "own": Teacher(hint="Go.")}),
        "options": {"micro_batch_tokens": 90, "use_rewards": True, "minibatches": 2},
    },
    "moving average": {**AVERAGED, "options": {"freeze_vision": False, "method": "jsd"}},
    # A pair stays whole, and the rank without one makes as many calls as the other.
    "dpo": {"cls": DPO, "broken": (0,), "data": {"on_bad_record": "skip"}, "options": {"share_prefix": False}},
    "tgdpo": {"cls": TGDPO, "teacher": lambda model_of: model_of("teacher"), "options": {"lora": LoRA(3)}},
    # Episodes differ in their turns. The first rank starts with no record, so it gets what the second's tools gave.
    "episodes": {
        "cls": VideoKTR,
        "broken": (0, 1),
        "data": {"on_bad_record": "skip"},
        "options": {**EPISODES, "freeze_vision": False, "sampler": NativeSampler(gather_weights=False)},
    },
    "episodes, shared engine": on_a_shared_engine(**EPISODES),
    "critic": {"cls": SAO, "broken": (0, 1), "data": {"on_bad_record": "skip"}, "options": {**EPISODES, **CRITIC}},
    "critic, ddp": {"cls": PPO, "strategy": "ddp", "options": CRITIC},
    # The first rank starts with no record. Both models decode, the policy a layer at a time, and the records recur.
    "sources": {
        "broken": (0, 1),
        "records": 4,
        "data": {"on_bad_record": "skip"},
        "source": lambda model_of: Replay(MENTOR(model_of("teacher"), hinted_trees(), count=1), reflect_below=1),
        "steps_in_all": 4,
        "options": {"group_size": 4, "minibatches": 2, "sampler": NativeSampler(gather_weights=False)},
    },
    "ahead": AHEAD,
    # All of the first rank's groups tie, so it serves the passes of the second's branches.
    "branches": {
        "options": {
            "credit": MonteCarloCredit(1, 2),
            "rewards": [TiesOnText()],
            "sampler": NativeSampler(gather_weights=False),
        }
    },
    "stare": {"cls": VideoKTR, "callbacks": rising_stare},
    "combined": {
        "cls": PEPO,
        "callbacks": rising_stare,
        "options": {"credit": PGPOCredit(), "objective": GSPO(0.01, 0.01), "minibatches": 2},
    },
}
OTHERS = {
    "bf16-mixed": {"cls": VideoKTR, "options": {"freeze_vision": False}, "trainer": {"precision": "bf16-mixed"}},
    "bf16-true": {"cls": PEPO, "options": {"lora": LoRA(4)}, "trainer": {"precision": "bf16-true"}},
    "over all nodes": {"cls": PEPO, "fsdp": {"shard_size": 4}},
    "offload": {"cls": PEPO, "fsdp": {"cpu_offload": True}},
    "bad record": {"broken": (7,)},
    "bad reward": {"options": {"rewards": [FailsOnVideo()]}},
    "bad reward, shared engine": on_a_shared_engine(rewards=[FailsOnVideo()]),
    "bad pass": {"options": {"credit": UnevenCredit(fails=True)}},
    "saves": {"cls": PEPO, "kind": "qwen3_vl", "steps": 2, "save": True},
    "saves lora": {"options": {"lora": LoRA(4)}, "save": True},
    "saves stare": {"cls": VideoKTR, "callbacks": rising_stare, "steps": 2, "save": True},
    "resumes stare": {"cls": VideoKTR, "callbacks": rising_stare, "resume": "saves stare.ckpt"},
    "saves average": {**VARIANTS["moving average"], "steps": 2, "save": True},
    "resumes average": {**VARIANTS["moving average"], "resume": "saves average.ckpt"},
    "saves critic": {**VARIANTS["critic"], "steps": 2, "save": True},
    "resumes critic": {**VARIANTS["critic"], "resume": "saves critic.ckpt"},
    "unbroken": {"cls": PEPO, "kind": "qwen3_vl"},
    "saves ahead": {**AHEAD, "steps": 2, "save": True},
    "resumes ahead": {**AHEAD, "resume": "saves ahead.ckpt"},
    "resumes": {"cls": PEPO, "kind": "qwen3_vl", "resume": "given.ckpt"},
}
if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # older torch
    del VARIANTS["unused module"]
SCENARIOS = METHODS | VARIANTS | OTHERS


class Metrics(Recorder):
    def on_train_start(self, trainer, module):
        self.trained, score = [], module.policy.score

        def noting(rollouts, *signals):
            if torch.is_grad_enabled():
                self.trained += [rollouts.prompts[index].sample.id for index in rollouts.group.tolist()]
            return score(rollouts, *signals)

        module.policy.score = noting

    def on_before_optimizer_step(self, trainer, module, optimizer):
        """Gradients may be sharded, so none is kept."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)
        # A run that is to be resumed stops early, but has the length of the whole for PEPO's schedule.
        trainer.should_stop |= trainer.global_step == self.stop_at


def run(name, model_of, folder, accelerator="cpu"):
    """The final weights and each step's metrics, or the error."""
    scenario = {"cls": GRPO, "kind": "qwen2_5_vl", "options": {}, **SCENARIOS[name]}
    count, devices = (int(os.environ.get(key, "1")) for key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    speedups = Speedups(compile=name == "bf16-mixed")  # on a GPU, each scenario would be compiled afresh
    cls, options = scenario["cls"], {"speedups": speedups, **STEADY, **scenario["options"]}
    if issubclass(cls, SFT | DPO):
        cls = lambda model, group_size, **options: scenario["cls"](model, **options)  # noqa: E731
    options |= {"teacher": scenario["teacher"](model_of)} if "teacher" in scenario else {}
    options |= {"source": scenario["source"](model_of)} if "source" in scenario else {}
    module = make_module(cls, model_of(scenario["kind"]), **options)
    load = module.configure_model

    def load_with_many_eos_tokens():  # so that completions differ in length
        load()
        module.policy.vocabulary.eos_ids = torch.arange(0, 256, 5, device=module.policy.device)

    module.configure_model = load_with_many_eos_tokens
    sizes = {"batch_size": GLOBAL_BATCH // count, "val_batch_size": 2, "shuffle": False, "num_workers": 0}
    train = records(scenario.get("broken", ()))[: scenario.get("records")]
    val = records()[:5]
    if scenario.get("served"):
        train, val = (
            [each if each.id.startswith("Broken") else sample(each.id) for each in own] for own in (train, val)
        )
    data = VideoDataModule(train, val, **sizes, **scenario.get("data", {}))
    recorder = Metrics()
    recorder.stop_at = scenario.get("steps")
    fsdp = FSDP(timeout_minutes=TIMEOUT_MINUTES, **scenario.get("fsdp", {}))
    trainer = make_trainer(
        strategy=scenario.get("strategy", fsdp) if "WORLD_SIZE" in os.environ else "auto",
        accelerator=accelerator,
        devices=devices,
        num_nodes=count // devices,
        max_steps=scenario.get("steps_in_all", 3),
        num_sanity_val_steps=0,
        callbacks=[recorder, *scenario.get("callbacks", list)(), *[Served()] * scenario.get("served", 0)],
        **scenario.get("trainer", {}),
    )
    try:
        trainer.fit(module, data, ckpt_path=folder / scenario["resume"] if "resume" in scenario else None)
    except MMRLError as error:
        return {"error": str(error)}
    except ZeroDivisionError as error:
        return {"error": brief(error)}
    if scenario.get("save"):
        trainer.save_checkpoint(folder / f"{name}.ckpt")
    state = [value for each in trainer.optimizers[0].state.values() for value in each.values() if value.ndim]
    held = {"policy": module.parameters(), "optimizer": state}
    held["reference"] = [weight for model in module._references for weight in model.parameters()]
    held["teachers"] = [weight for model in module.teachers.models.values() for weight in model.parameters()]
    held["teachers"] += [weight for weights in module.teachers.state().values() for weight in weights.values()]
    return {
        "bytes": {key: sum(local(each).nbytes for each in tensors) for key, tensors in held.items()},
        "weights": {key: value.cpu().clone() for key, value in module.policy.named_weights()},
        "metrics": [*recorder.metrics, {key: float(value) for key, value in trainer.callback_metrics.items()}],
        "gathered": [each.most for each in trainer.callbacks if isinstance(each, GatheredLayers)],
        "chosen": [each.chosen for each in trainer.callbacks if isinstance(each, ChosenExperts)],
        "trained": [name for name in recorder.trained if name],  # a filler has no id
        "lengths": [each.lengths.tolist() for each in recorder.rollouts if each],
        "timeouts": timeouts(module) if trainer.strategy is fsdp and accelerator == "cpu" else [],
    }


def timeouts(module):
    """In minutes: those of the groups that the weights are sharded over, and that of the group for messages."""
    groups = [*next(module.parameters()).device_mesh.get_all_groups(), module.ranks._group]
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60 for group in groups]


if __name__ == "__main__":
    models, out, *names = sys.argv[1:]
    for name in names:
        result = run(name, lambda kind: str(Path(models, kind)), Path(out), os.environ.get("TEST_ACCELERATOR", "cpu"))
        torch.save(result, Path(out, f"{name}.{os.environ['RANK']}.pt"))
