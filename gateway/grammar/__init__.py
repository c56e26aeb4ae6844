"""Schemas and other constraints as grammars, whichever engine enforces them."""
