"""The vLLM samplers, and their parts."""
