"""From raw recordings to training clips, with a model's help."""
