"""OpenAI's wire format, and the other HTTP routes."""
