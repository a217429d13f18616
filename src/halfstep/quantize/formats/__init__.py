"""How each narrow format is planned, written into a graph and recognised."""
