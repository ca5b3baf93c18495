"""The data scan, which infers a schema and computes a profile from the rows."""
