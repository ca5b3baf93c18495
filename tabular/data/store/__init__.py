"""Store scanned rows for repeated reading, in a binary cache or as CSV files."""
