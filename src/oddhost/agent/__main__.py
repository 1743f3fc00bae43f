"""The agent's process. `oddhost agent` parses its options and then replaces itself with this module."""

import sys

from oddhost.agent.log import log_to_stderr
from oddhost.agent.runner import run_agent
from oddhost.agent.settings import AgentSettings
from oddhost.core.errors import OddhostError


def main(settings_json: str) -> int:
    """Run the agent with the serialized `AgentSettings`, and return the exit status."""
    try:
        run_agent(AgentSettings.from_json(settings_json), log_to_stderr)
    except OddhostError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    else:
        return 0
    log_to_stderr(f"error: {cause}")
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
