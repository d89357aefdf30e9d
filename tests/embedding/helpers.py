"""What several tests of tables share."""

SHARDINGS = ("replicated", "table", "rows", "columns")
