"""Finding the workloads of a graph, with their epilogues, and choosing a kernel for each."""
