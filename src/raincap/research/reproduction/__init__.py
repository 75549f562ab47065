"""The whole paper in one call: every stage, Table I and the report."""
