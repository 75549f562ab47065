"""The networks in PyTorch, for training and for the torch engine."""
