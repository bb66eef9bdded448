"""Read: validate and number the input rows, store them as chunks, and encode their keys."""
