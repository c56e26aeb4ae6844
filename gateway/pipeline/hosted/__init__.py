"""A hosted model: a job goes out in OpenAI's words, and its reply comes back as Updates."""
