"""`gateway compare`: whether two backends or models behave alike on the same requests."""
