"""Search: find the candidates of each query, in its own shard group and then in those it is forwarded to."""
