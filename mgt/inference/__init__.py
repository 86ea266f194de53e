"""Running trained models, and writing their results."""
