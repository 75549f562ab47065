"""A model in forms that other runtimes load."""
