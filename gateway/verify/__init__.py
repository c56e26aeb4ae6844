"""Checks of a model's files, its pinned ids and its live replicas."""
