"""A mock of `vllm serve`: several replicas in one process of their own."""
