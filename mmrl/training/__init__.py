"""The stages of a training step, which ``GRPO`` joins."""
