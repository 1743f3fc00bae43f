"""The components that turn readings into standardized deviations."""
