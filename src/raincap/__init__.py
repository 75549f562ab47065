"""Says what is in a photo taken in heavy rain."""
