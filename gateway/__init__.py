"""Verbatim Gateway: an OpenAI-compatible inference gateway that verifies every token it sends."""
