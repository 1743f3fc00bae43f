"""The web console: server-rendered pages, which write through the JSON API."""
