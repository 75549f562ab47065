"""Images in, caption formats out."""
