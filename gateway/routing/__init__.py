"""Which replica serves a request, when, and what follows if it fails."""
