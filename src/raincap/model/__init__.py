"""What every engine shares: the model folder, prompts, decoding, the weather reading and confidence."""
