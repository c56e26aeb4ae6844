"""The models that this process serves, and how they follow the configuration."""
