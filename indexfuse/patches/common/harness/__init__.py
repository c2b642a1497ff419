"""What the tools need from an engine. No server imports this."""
