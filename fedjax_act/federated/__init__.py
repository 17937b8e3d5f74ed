"""Local training, client mapping, aggregation and algorithms. Pure."""
