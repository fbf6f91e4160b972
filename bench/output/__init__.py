"""The tables and the plots that the benchmarks print and draw."""
