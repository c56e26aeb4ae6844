"""Benchmarks: real processes on loopback, in front of a mock of `vllm serve`. See `python -m bench --help`."""
