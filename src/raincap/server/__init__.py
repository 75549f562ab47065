"""The HTTP server and its page. Every module but `settings` needs the `serve` extra."""
