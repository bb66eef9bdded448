"""One module or package for each input format. Each builds a `Source`."""
