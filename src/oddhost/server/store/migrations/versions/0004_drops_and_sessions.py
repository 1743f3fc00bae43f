"""Dropped and late values, dropped notifications, Prometheus senders, console sessions and write probes."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("hosts", sa.Column("evaluated_wall_us", sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE hosts SET evaluated_wall_us = arrived_wall_us")
    op.add_column("migrations", sa.Column("sizes", sa.JSON()))
    op.add_column("incidents", sa.Column("cause", sa.Text()))
    op.add_column("records", sa.Column("evaluated_count", sa.Integer()))
    op.add_column("layouts", sa.Column("late_wall_us", sa.BigInteger()))
    op.create_table(
        "senders",
        sa.Column("instance", sa.Text(), primary_key=True),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("updated_wall_us", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "drops",
        sa.Column("host", sa.Text(), primary_key=True),
        sa.Column("reason", sa.Text(), primary_key=True),
        sa.Column("value_count", sa.BigInteger(), nullable=False),
        sa.Column("last_wall_us", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "drop_watermarks",
        sa.Column("shard_index", sa.Integer(), primary_key=True),
        sa.Column("shard_count", sa.Integer(), primary_key=True),
        sa.Column("processed_id", sa.BigInteger(), nullable=False),
        sa.Column("processed_wall_us", sa.BigInteger(), nullable=False),
    )
    # Most requests in an existing inbox have been evaluated, so replaying them must not count duplicates.
    op.execute(
        "INSERT INTO drop_watermarks (shard_index, shard_count, processed_id, processed_wall_us)"
        " SELECT 0, 0, id, arrived_wall_us FROM inbox ORDER BY id DESC LIMIT 1"
    )
    op.create_table(
        "dropped_notifications",
        sa.Column("incident", sa.Text(), primary_key=True),
        sa.Column("receiver", sa.Text(), primary_key=True),
        sa.Column("status", sa.Text(), primary_key=True),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("dropped_wall_us", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("token_name", sa.Text(), nullable=False),
        sa.Column("token_proof", sa.Text(), nullable=False),
        sa.Column("expires_wall_us", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "write_probes",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
