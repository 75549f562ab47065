"""Training, evaluation, reproduction, adaptation and export."""
