"""Notifications: incident events pass through silencing and grouping into an outbox for each receiver."""
