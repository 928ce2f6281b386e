"""batchmap and a hand-written DAG under one seeded plan of faults. BENCHMARKS.md has the method."""
