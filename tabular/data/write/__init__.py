"""Write predictions, shards and normalized CSV files."""
