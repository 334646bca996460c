import inspect

import pytest
import torch
from mmrl.callbacks import AdaptiveEntropyBonus, RolloutMonitor

from mmrl import TokenCallback, callbacks
from tests.helpers import ROOT, bare_rollouts, doc_examples, read_metrics

DATA = "--data.train data.jsonl --data.val null --data.test null --data.num_workers 0"
SHORT = f"{DATA} --trainer.max_steps 2 --trainer.accelerator cpu --model.max_new_tokens 3"
CONFIGS = [*doc_examples("entropy.md", "yaml"), *doc_examples("entropy-reference.md", "yaml")]


def test_the_docs_name_every_entropy_callback_and_its_options():
    docs = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("entropy*.md"))
    public = (getattr(callbacks, name) for name in callbacks.__all__)
    kinds = [RolloutMonitor, *(kind for kind in public if issubclass(kind, TokenCallback))]
    assert AdaptiveEntropyBonus in kinds
    names = [name for kind in kinds for name in (kind.__name__, *inspect.signature(kind).parameters)]
    assert [name for name in names if f"`{name}`" not in docs] == []


@pytest.mark.parametrize(
    ("example", "metric"),
    list(
        zip(
            [doc_examples("entropy.md", "bash")[0], *CONFIGS],
            ["adaptive_entropy_bonus/gate", "collapse_stop/floor", "kl_cov/tokens", "entropy_minimisation/loss"],
            strict=True,
        )
    ),
    ids=["bonus", "stare", "kl_cov", "minimisation"],
)
def test_the_examples_train(example, metric, mmrl, tiny, project):
    (project / "more.yaml").write_text(example)
    command = example.replace("\\", "") if example.startswith("mmrl") else "mmrl fit -c quickstart -c more.yaml"
    status, printed = mmrl(*f"{command} {SHORT}".split()[1:], "--model.model_name", tiny("smolvlm"))
    assert status == 0, printed
    assert f"train/{metric}" in read_metrics(project / "runs/quickstart/version_0")[-1]


def test_the_guides_signal_and_rule_do_what_it_says():
    names = {}
    exec("\n".join(doc_examples("extending.md", "python")), names)
    rollouts = bare_rollouts([[1, 1, 1, 1], [1, 1, 0, 0]], advantage=torch.tensor([2.0, -1]))
    rollouts.completion_ids = torch.tensor([[5, 6, 5, 5], [0, 0, 0, 0]])
    rollouts.signals["repeated"] = names["Repeated"]()(rollouts, None)
    assert rollouts.signals["repeated"].tolist() == [[0, 0, 1, 1], [0, 1, 0, 0]]
    assert names["FreshCredit"]()(rollouts).tolist() == [[2, 2, 0, 0], [-1, -1, 0, 0]]
