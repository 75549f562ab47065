"""Captioned sets, and rainy and clean pairs."""
