"""The detection service without its HTTP layer: it stores requests durably, runs the engine, and applies verdicts."""
