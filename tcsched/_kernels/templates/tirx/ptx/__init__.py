"""PTX instructions by name, a module for each family. They know no workload and no config."""
