"""The placement control loop of the service: it proposes plans, executes approved ones, and reports outcomes."""
