"""Dataset files and Hub datasets, as lazy sequences of records."""
