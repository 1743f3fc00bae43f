"""OTLP/HTTP metrics: request bodies, their data points, and the preset for OpenTelemetry's host metrics."""
