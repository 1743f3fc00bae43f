"""Forecasts of exhaustion."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("incidents", sa.Column("exhaustion_us", sa.BigInteger()))
    op.add_column("incidents", sa.Column("seconds_left", sa.Double()))
