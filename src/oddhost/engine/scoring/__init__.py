"""The components that turn deviations into an anomaly score and an alert ratio."""
