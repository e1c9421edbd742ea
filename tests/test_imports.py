"""No module imports itself through others. Imports inside functions and for annotations count too."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("tcsched", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tcsched._tools.bench.run" in imports["tcsched._tools.cli.bench"]  # inside a function
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the modules
