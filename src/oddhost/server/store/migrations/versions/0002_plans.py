"""Plans, their log, and the migrations that they began."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "plans",
        sa.Column("id", serial, primary_key=True),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("plan", sa.JSON(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("incident", sa.Text()),
        sa.Column("made_wall_us", sa.BigInteger(), nullable=False),
        sa.Column("approved_by", sa.Text()),
        sa.Column("held", sa.Text()),
        sa.Column("outcome", sa.Text()),
        sqlite_autoincrement=True,
    )
    op.create_index("plans_by_status", "plans", ["status"])
    op.create_index("plans_by_incident", "plans", ["incident"])
    op.create_table(
        "plan_steps",
        sa.Column("id", serial, primary_key=True),
        sa.Column("plan", sa.BigInteger()),
        sa.Column("made_wall_us", sa.BigInteger(), nullable=False),
        sa.Column("author", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("steps_by_plan", "plan_steps", ["plan", "id"])
    op.create_table(
        "migrations",
        sa.Column("id", serial, primary_key=True),
        sa.Column("plan", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("vm", sa.Text(), nullable=False),
        sa.Column("roles", sa.JSON(), nullable=False),
        sa.Column("silences", sa.JSON(), nullable=False),
        sa.Column("start_wall_us", sa.BigInteger(), nullable=False),
        sa.Column("end_wall_us", sa.BigInteger()),
        sa.Column("arrived", sa.Boolean(), nullable=False),
        sqlite_autoincrement=True,
    )
