"""Chooses how a model is run, from its config alone."""

from typing import Any, Literal

from mmrl.policy.adapters.base import Adapter
from mmrl.policy.adapters.family import FamilyAdapter
from mmrl.utils.errors import require

PathName = Literal["packed", "padded", "plain"]


def choose_path(adapter: Adapter, share_prefix: bool | None) -> tuple[PathName, str]:
    """The fastest path that gives the model's own results, and why it is that one."""
    if share_prefix is False:
        return "plain", "share_prefix is false"
    name, reason = _fastest(adapter)
    require(
        not share_prefix or name == "packed",
        f"share_prefix needs an adapter and full causal attention, but {reason}. "
        f"Leave --model.share_prefix unset to take the {name} path.",
    )
    return name, reason


def _fastest(adapter: Adapter) -> tuple[PathName, str]:
    kind = adapter.config.model_type
    if not (isinstance(adapter, FamilyAdapter) and adapter.knows_model):
        return "plain", f"mmrl has no adapter for {kind} models"
    # In a packed row, a recurrent state or a window would run from one completion into the next.
    if others := sorted(set(layer_types(adapter.config)) - {"full_attention"}):
        return "padded", f"this {kind} model has {' and '.join(others)} layers"
    if not adapter.causal:
        return "padded", f"the vision tokens of {kind} models attend in both directions"
    return "packed", f"every layer of this {kind} model has full attention"


def layer_types(config: Any) -> list[str]:
    """The kind of each decoder layer. A config that lists none has one kind throughout."""
    text = config.get_text_config()
    kind = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return list(getattr(text, "layer_types", None) or [kind] * text.num_hidden_layers)
