"""Alembic's entry point. `Database.migrate` passes the connection in the configuration."""

from alembic import context

from oddhost.server.store.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
with context.begin_transaction():
    context.run_migrations()
