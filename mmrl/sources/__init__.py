"""Sources make the rollouts of a step from its prompts."""
