"""Keeps each reply's ids, and finds them again when a client sends that turn back."""
