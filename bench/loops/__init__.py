"""Real generations of small models, and how well their loops are found."""
