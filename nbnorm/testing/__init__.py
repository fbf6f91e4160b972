"""The float64 reference, and the accuracy that results are held to."""
