"""The detection service on a Ray cluster: API processes fill a shared inbox, and each shard evaluates its own hosts."""
