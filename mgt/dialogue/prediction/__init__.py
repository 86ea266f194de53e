"""From a trained model to findings."""
