"""``mmrl plan``: one training step, run on tensors that have no memory behind them, and counted."""
