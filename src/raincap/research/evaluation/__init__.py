"""Caption metrics and the comparison of methods."""
