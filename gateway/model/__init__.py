"""What a model's folder says: its files and its vocabulary."""
