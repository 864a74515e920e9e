"""No module of the package imports itself through others. Imports in functions and under `TYPE_CHECKING` count."""

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("flowcage", cache_dir=None)
    cycles = []
    for module in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(module)):
            if way_back := graph.find_shortest_chain(imported, module):
                cycles.append(" -> ".join([module, *way_back]))
    assert not cycles, "\n".join(cycles)
