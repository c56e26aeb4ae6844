"""From a conversation to the ids that the model gets."""
