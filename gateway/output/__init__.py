"""From the ids that the model wrote to a reply."""
