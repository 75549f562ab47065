"""The HTTP server and its page. Every module but `options` needs the `serve` extra."""
