"""The optional Ray Data back end of `caption` and `synth`. Ray is imported only once work is sent to it."""
