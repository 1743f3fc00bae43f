"""Who owns each shard of a cluster."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "shards",
        sa.Column("owner", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("done_id", sa.BigInteger(), nullable=False),
        sa.Column("done_wall_us", sa.BigInteger(), nullable=False),
        sa.Column("reported_wall_us", sa.BigInteger(), nullable=False),
        sa.Column("status", sa.JSON(), nullable=False),
    )
