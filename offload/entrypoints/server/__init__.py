"""The HTTP server: OpenAI's protocol, and the routes that web UIs expect beside it."""
