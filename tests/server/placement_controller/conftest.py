from tests.server.detection.conftest import clock, start_service  # noqa: F401
from tests.server.notify.conftest import bypass_proxy, mock_webhook  # noqa: F401
