"""The ways in which a policy runs its model over prompts and completions."""
