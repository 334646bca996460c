"""The samplers that draw answers with vLLM, and their parts."""
