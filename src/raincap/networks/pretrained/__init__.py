"""The BLIP, GIT and VisionEncoderDecoder families, run by transformers."""
