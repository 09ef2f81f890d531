"""A run does not resume on tables that are now read otherwise than when it was trained."""

import pytest

from tests.builder.graphs import build


@pytest.mark.parametrize(
    ("nodes", "edges", "is_corrected"),
    [
        ("id,y\n1,a\n", "a,b\n1,1\n", False),
        ("id,y\n1.0,a\n1.5,b\n", "a,b\n1.0,1.5\n", False),
        ("id,y\n1.0,a\n", "a,b\n1.0,1.0\n", True),
        ("id,y\n1,a\n", "a,b\n1,1.0\n", True),
        ("id,y\n1,['a']\n", "a,b\n1,1\n", True),
    ],
)
def test_only_a_corrected_reading_changes_the_fingerprint(tmp_path, nodes, edges, is_corrected):
    graph = build(tmp_path, {"label": "y"}, {"unknown": "drop"}, nodes_csv=nodes, edges_csv=edges)
    assert graph.num_edges() == 1
    assert (graph.fingerprint != graph.manifest["content_hash"]) == is_corrected
