"""Network parts that both models use."""
