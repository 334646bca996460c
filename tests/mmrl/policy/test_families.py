"""Every family on the path that it gets, against the model's own forward."""

import pytest
import torch
import transformers as tf

from mmrl.policy.adapters import ADAPTERS
from mmrl.policy.adapters.gemma import Gemma3Adapter
from mmrl.policy.adapters.text import MODEL_TYPES
from mmrl.policy.paths import choice
from mmrl.policy.testing import check_adapter
from tests.helpers import ROOT, doc_examples
from tests.tiny import ALL_FAMILIES, TEXT_MODELS
from tests.tiny.common import EXPERTS, text_config
from tests.tiny.qwen import HYBRID

pytestmark = pytest.mark.usefixtures("loaded_once")


@pytest.mark.parametrize("kind", [*ALL_FAMILIES, *TEXT_MODELS])
def test_scores_gradients_and_decoding_equal_the_models_own(tiny, kind):
    errors = check_adapter(tiny(kind))
    assert max(errors.values()) < 1e-4
    assert ("gradient of the vision encoder" in errors) == (kind not in TEXT_MODELS)


@pytest.mark.parametrize("kind", [kind for kind in MODEL_TYPES if kind not in TEXT_MODELS])
def test_so_do_those_of_every_other_text_model_that_leaves_the_plain_path(tiny, tmp_path, kind):
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny("llama"))
    sizes = text_config(tokenizer, num_hidden_layers=2, head_dim=12)
    if "moe" in kind or kind == "qwen3_next":
        sizes |= {**EXPERTS, "shared_expert_intermediate_size": 16}
    if kind.startswith(("qwen3_5", "qwen3_next")):
        sizes |= HYBRID | {"layer_types": ["linear_attention", "full_attention"]}
    if kind in ("mistral", "gemma3_text"):
        sizes["sliding_window"] = 8
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert max(check_adapter(str(tmp_path)).values()) < 1e-4


def test_the_docs_name_every_family_and_their_adapter_passes_the_check(tiny, monkeypatch, capsys):
    page = (ROOT / "docs/models.md").read_text("utf-8")
    assert [kind for kind in [*ADAPTERS, *MODEL_TYPES] if f"`{kind}`" not in page] == []
    monkeypatch.setitem(ADAPTERS, "llava", None)  # so that the example's entry is taken out afterwards
    exec(doc_examples("models.md", "python")[0].replace("tiny-llava", tiny("llava")), {})
    assert "gradient of the vision encoder" in capsys.readouterr().out


def test_the_check_finds_that_packing_leaks_through_a_recurrent_layer(tiny, monkeypatch):
    monkeypatch.setattr(choice, "layer_types", lambda config: ["full_attention"])
    monkeypatch.setattr("mmrl.policy.testing._decoded", lambda policy, rollouts: rollouts.old_logp)
    with pytest.raises(AssertionError, match=r"on the packed path, is off .* log-probs.*independence from siblings"):
        check_adapter(tiny("qwen3_5"))


def test_the_check_finds_pixels_that_are_not_the_processors(tiny, monkeypatch):
    class Unscaled(Gemma3Adapter):
        def _normalise(self, pixels):
            return pixels / 255

    monkeypatch.setitem(ADAPTERS, "gemma3", Unscaled)
    with pytest.raises(AssertionError, match=r"in: the processor's own inputs \("):
        check_adapter(tiny("gemma3"))
